"""The mathematics of pricing: arrays in, arrays out. No I/O, clock, SQL or HTTP."""
