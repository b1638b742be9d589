"""The psycopg connection of a store: host failover, detection of a frozen server, and deferred writes.

Behind a pooler, it keeps no session state on the server, so each transaction can use another server connection.
"""

import time
from contextlib import closing
from typing import Any, Self, TypeVar

import psycopg
from psycopg import generators, pq
from psycopg.abc import PQGen
from psycopg.rows import TupleRow

from tldp_pricing.store.bulk import DeferredParameter

T = TypeVar("T")

_PROBE_INTERVAL_SECONDS = 2
_MAX_DEFERRED_BYTES = 2**16
_ADDRESS_KEYS = ("host", "hostaddr", "port")
_IS_BACKEND_BUSY_SQL = f"""SELECT FROM pg_stat_activity WHERE pid = %s
    AND (state NOT LIKE 'idle%%' OR state_change > now() - interval '{_PROBE_INTERVAL_SECONDS} s')"""


class Connector:
    """Opens connections with the libpq `parameters`. Of several hosts, the last one that was usable is tried first."""

    def __init__(self, parameters: dict[str, Any], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.host_index = 0
        self._parameters = parameters
        address_lists = {key: str(parameters[key]).split(",") for key in _ADDRESS_KEYS if key in parameters}
        self.host_count = max(map(len, address_lists.values()), default=1)
        self._address_lists = {key: values for key, values in address_lists.items() if len(values) == self.host_count}

    def open_connection(self) -> "StoreConnection":
        """Return a connection in autocommit mode. Raises `psycopg.OperationalError` if no host is usable."""
        causes, first_index = [], self.host_index
        for offset in range(self.host_count):
            index = (first_index + offset) % self.host_count
            address: dict[str, Any] = {key: values[index] for key, values in self._address_lists.items()}
            try:
                connection = StoreConnection.connect(
                    autocommit=True, prepare_threshold=None, cursor_factory=_StoreCursor, **self._parameters | address
                )
            except psycopg.OperationalError as error:
                causes.append(str(error).partition("\n")[0])
                continue
            connection.connector, connection.host_index, connection.deferred_statements = self, index, []
            connection.prepared_names = {}
            # An attempt that was waiting for a frozen host must not undo a failover when that host resumes.
            if self.host_index == first_index:
                self.host_index = index
            return connection
        raise psycopg.OperationalError("; ".join(causes))

    def is_backend_busy(self, backend_pid: int) -> bool:
        """Return True if the server accepts a new connection, and reports that `backend_pid` is executing."""
        try:
            with closing(self.open_connection()) as connection:
                return connection.execute(_IS_BACKEND_BUSY_SQL, [backend_pid]).rowcount > 0
        except psycopg.Error:
            return False


class StoreConnection(psycopg.Connection[TupleRow]):
    """A connection from `Connector`.

    Attributes:
        backend_pid: The server process of the current transaction. While it is set, a statement can take any time,
            provided that the server reports that process as busy. Otherwise the connector's timeout applies.
    """

    connector: Connector
    host_index: int
    deferred_statements: list[tuple[bytes, list[bytes]]]
    prepared_names: dict[bytes, bytes]
    backend_pid: int | None = None
    has_timed_out = False

    @property
    def is_superseded(self) -> bool:
        """Whether a later connection found this one's host unusable, so that it may be a former primary."""
        return self.host_index != self.connector.host_index

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._enforce_timeout(gen), *args, **kwargs)

    def commit(self) -> None:
        """Send the deferred statements and COMMIT in one round trip."""
        if self.deferred_statements:
            self.deferred_statements.append((b"COMMIT", []))
            self.flush_statements()
        else:
            super().commit()

    def rollback(self) -> None:
        self.deferred_statements.clear()
        super().rollback()

    def defer_statement(self, statement: str, parameter: bytes) -> None:
        """Queue `statement`. The queue is sent at once if it is large, or if no transaction is open."""
        encoded_statement = statement.encode()
        # A pooler reports a process id of its own. Queries are never prepared: their best plans change as tables grow.
        if encoded_statement not in self.prepared_names and self.backend_pid == self.pgconn.backend_pid:
            self._prepare_statement(encoded_statement)
        self.deferred_statements.append((encoded_statement, [parameter]))
        byte_count = sum(len(parameters[0]) for _, parameters in self.deferred_statements)
        if byte_count > _MAX_DEFERRED_BYTES or self.pgconn.transaction_status != pq.TransactionStatus.INTRANS:
            self.flush_statements()

    def flush_statements(self) -> None:
        """Execute the deferred statements. Raises the error of the first one that fails, and skips the rest."""
        if not self.deferred_statements:
            return
        statements, self.deferred_statements = self.deferred_statements, []
        try:
            results = self.wait(_execute_pipeline(self.pgconn, statements, self.prepared_names))
        except BaseException:
            self.close()  # It may still be in pipeline mode.
            raise
        _check_results(results)

    def _prepare_statement(self, statement: bytes) -> None:
        name = b"tldp_%d" % len(self.prepared_names)
        self.pgconn.send_prepare(name, statement)
        _check_results(self.wait(generators.execute(self.pgconn)))
        self.prepared_names[statement] = name

    def _enforce_timeout(self, operation: PQGen[T]) -> PQGen[T]:
        """Run `operation`, and fail if the server is frozen. Its kernel still sends ACKs, so TCP cannot detect that.

        While the socket is not ready, psycopg resumes the generator with a false value ten times per second.
        """
        try:
            event, active_at = next(operation), time.monotonic()
            while True:
                if ready := (yield event):
                    active_at = time.monotonic()
                elif self.backend_pid is None:
                    if time.monotonic() - active_at > self.connector.timeout_seconds:
                        break
                elif time.monotonic() - active_at > _PROBE_INTERVAL_SECONDS:
                    if not self.connector.is_backend_busy(self.backend_pid):
                        break
                    active_at = time.monotonic()
                event = operation.send(ready)
        except StopIteration as stop:
            result: T = stop.value
            return result
        self.has_timed_out = True
        self.close()
        raise psycopg.OperationalError("the server did not respond")


class _StoreCursor(psycopg.Cursor[TupleRow]):
    """Executes a statement after the deferred ones. Of several statements in one string, the last has the result."""

    connection: StoreConnection

    @property
    def description(self) -> Any:
        """The DB-API description as tuples, because building psycopg's `Column` objects costs more than a lookup."""
        result = self.pgresult
        if result is None or result.status != pq.ExecStatus.TUPLES_OK:
            return None
        return [
            ((result.fname(index) or b"").decode(), result.ftype(index), None, None, None, None, None)
            for index in range(result.nfields)
        ]

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        if params and isinstance(params, tuple) and isinstance(params[0], DeferredParameter):
            self.connection.defer_statement(query, params[0])
            return self
        self.connection.flush_statements()
        super().execute(query, params, **options)
        while self.nextset():
            continue
        return self

    def executemany(self, *args: Any, **kwargs: Any) -> None:
        self.connection.flush_statements()
        super().executemany(*args, **kwargs)


def _check_results(results: list[pq.abc.PGresult]) -> None:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)


def _execute_pipeline(
    pgconn: pq.abc.PGconn, statements: list[tuple[bytes, list[bytes]]], prepared_names: dict[bytes, bytes]
) -> PQGen[list[pq.abc.PGresult]]:
    """Send `statements` in one write, and return their results.

    `Connection.pipeline` writes each statement separately. The server's idle timeout does not run between them, so a
    process that stalled there would keep its locks.
    """
    pgconn.enter_pipeline_mode()
    for statement, parameters in statements:
        if name := prepared_names.get(statement):
            pgconn.send_query_prepared(name, parameters)
        else:
            pgconn.send_query_params(statement, parameters)
    pgconn.pipeline_sync()
    yield from generators.send(pgconn)
    results = []
    for _ in range(len(statements) + 1):  # The synchronization point also has a result.
        results += yield from generators.fetch_many(pgconn)
    pgconn.exit_pipeline_mode()
    return results
