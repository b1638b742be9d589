"""`tldp demo`: the service on a temporary store, with simulated customers who call it through the client."""

from tldp_pricing.demo.runner import run_demo

__all__ = ["run_demo"]
