"""The Python client, which requests quotes from the service and sends feedback.

with Client("http://127.0.0.1:8000") as pricing:
    quote = pricing.quote("cape", {"risk": "HIGH"}, customer_id="c-1041", fallback_price=9.75)
    pricing.feedback(quote.quote_id, revenue=120.5)
"""

from tldp_pricing.client.clients import AsyncClient, Client
from tldp_pricing.client.exceptions import ClientError, Refused, Unavailable
from tldp_pricing.client.responses import Quote, Receipt
from tldp_pricing.schemas import Ask, Feedback

__all__ = ["Ask", "AsyncClient", "Client", "ClientError", "Feedback", "Quote", "Receipt", "Refused", "Unavailable"]
