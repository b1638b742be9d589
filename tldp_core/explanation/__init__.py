"""Attribution of prices, and of the price gaps between groups of customers, to the inputs of a policy."""
