"""A loopback TCP proxy for the test PostgreSQL server. It can stall traffic or disconnect around a COMMIT."""

import contextlib
import socket
import threading

BUFFER_BYTES = 65536


class FaultProxy:
    """A context manager that forwards connections from `port` to `target_port` while `forwarding_enabled` is set."""

    def __init__(self, target_port):
        self._target_port = target_port
        self.forwarding_enabled = threading.Event()
        self.forwarding_enabled.set()
        self._disconnect_marker = self._stall_marker = None
        self._disconnect_after_commit = False

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.forwarding_enabled.set()
        _close_socket(self._listener)

    def schedule_disconnect(self, marker, *, after_commit):
        """Disconnect the next transaction that sends `marker`, before or after the server receives its COMMIT."""
        self._disconnect_after_commit = after_commit
        self._disconnect_marker = marker.encode()

    def schedule_stall(self, marker):
        """Clear `forwarding_enabled` when a client next sends `marker`."""
        self._stall_marker = marker.encode()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._forward_requests, args=(client,), daemon=True).start()

    def _forward_requests(self, client):
        drop_responses = threading.Event()
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target_port)) as server:
            threading.Thread(target=self._forward_responses, args=(server, client, drop_responses), daemon=True).start()
            has_sent_marker = False
            while data := client.recv(BUFFER_BYTES):
                if self._stall_marker and self._stall_marker in data:
                    self._stall_marker = None
                    self.forwarding_enabled.clear()
                self.forwarding_enabled.wait()
                marker = self._disconnect_marker
                has_sent_marker = has_sent_marker or bool(marker and marker in data)
                if has_sent_marker and marker and b"COMMIT" in data:
                    self._disconnect_marker = None
                    if not self._disconnect_after_commit:
                        break
                    drop_responses.set()
                server.sendall(data)
            _close_socket(server)

    def _forward_responses(self, server, client, drop_responses):
        with contextlib.suppress(OSError):
            while (data := server.recv(BUFFER_BYTES)) and not drop_responses.is_set():
                self.forwarding_enabled.wait()
                client.sendall(data)
        _close_socket(client)


def _close_socket(connection):
    # shutdown() wakes a thread that is blocked in recv() or accept(); close() alone does not.
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
