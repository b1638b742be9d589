"""`tldp quote` and `tldp feedback`: price lists and sales reports as files, sent through the client."""
