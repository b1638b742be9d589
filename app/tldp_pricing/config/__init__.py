"""The config models and the loader of `tldp.toml`. The models' field names are public config keys, and are stored."""

from tldp_pricing.config.covariates import Covariate
from tldp_pricing.config.encoder import CovariateEncoder
from tldp_pricing.config.loader import load_config, parse_config
from tldp_pricing.config.market import Market
from tldp_pricing.config.prices import Prices
from tldp_pricing.config.root import Config
from tldp_pricing.config.sources import FileSource, MarketSource

__all__ = [
    "Config",
    "Covariate",
    "CovariateEncoder",
    "FileSource",
    "Market",
    "MarketSource",
    "Prices",
    "load_config",
    "parse_config",
]
