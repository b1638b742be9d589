"""The training lease, which assigns a market's job to one replica."""

from contextlib import closing

from tests.rollout.helpers import apply_config_text, open_store
from tldp_pricing.store.writer import Writer
from tldp_pricing.training.scheduler import _acquire_lease


def test_lease_is_denied_to_a_transaction_that_began_before_it_was_granted(tmp_path):
    def request_lease(transaction, lock_wait_seconds=0):
        transaction = transaction._replace(real_time=transaction.real_time - lock_wait_seconds)
        return _acquire_lease(transaction, store=store, market_id=1, snapshot_version=1, is_renewal=False)

    with closing(open_store(tmp_path)) as store, closing(Writer(store)) as writer:
        apply_config_text(store, '[markets.shop]\npolicy = "tldp"\nprice = { min = 10, max = 40 }')
        assert writer.run_transaction(lambda each: [request_lease(each), request_lease(each, 3)]) == [True, False]
