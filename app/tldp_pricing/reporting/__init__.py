"""Read-only views of a market: status, alarms, demand curves, quote records and exports."""
