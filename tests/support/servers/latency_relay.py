"""A loopback TCP relay that adds latency without limiting throughput."""

import queue
import socket
import threading
import time
from contextlib import suppress


class LatencyRelay:
    def __init__(self, target_port, round_trip_seconds=0.0):
        self._target_address = ("127.0.0.1", target_port)
        self._delay_seconds = round_trip_seconds / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.forwarding_enabled = (
            threading.Event()
        )  # clear it to simulate a network partition that neither peer is notified of
        self.forwarding_enabled.set()
        self._is_closed = False
        _start_thread(self._accept_connections)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Stop accepting connections. Established ones continue until a peer closes them."""
        self._is_closed = True
        self.forwarding_enabled.set()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()  # wakes `accept`

    def _accept_connections(self):
        with self._listener:
            while True:
                client_socket, _ = self._listener.accept()
                if self._is_closed:
                    return client_socket.close()
                _start_thread(self._relay_connection, client_socket)

    def _relay_connection(self, client_socket):
        with client_socket, suppress(OSError), socket.create_connection(self._target_address) as server_socket:
            threads = []
            for source, sink in ((client_socket, server_socket), (server_socket, client_socket)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                chunk_queue = queue.SimpleQueue()
                threads += (
                    _start_thread(self._receive_chunks, source, chunk_queue),
                    _start_thread(self._send_chunks, chunk_queue, sink),
                )
            for thread in threads:
                thread.join()

    def _receive_chunks(self, source, chunk_queue):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                chunk_queue.put((time.monotonic() + self._delay_seconds, data))
        chunk_queue.put((time.monotonic() + self._delay_seconds, b""))

    def _send_chunks(self, chunk_queue, sink):
        with suppress(OSError):
            while True:
                send_time, data = chunk_queue.get()
                if (wait_seconds := send_time - time.monotonic()) > 0:
                    time.sleep(wait_seconds)
                self.forwarding_enabled.wait()
                if not data:
                    return sink.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
