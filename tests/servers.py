"""Servers on a port of this machine: `ft serve`, and a mock of OpenAI's API."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import openai
import trl

from ft.tools.serve import app
from ft.tools.serve.access import Access
from ft.tools.serve.models import offer, start_all
from ft.tools.serve.server import Server
from ft.tools.serve.worker import Worker
from ft.tools.stored import open_run_or_model
from ft.tools.tiny import save_tiny_model, tiny_tokenizer
from ft.tools.trained import Trained


def client_for(port, key="key"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=http)


@contextmanager
def serving(runs):
    """From each name to a run, or to a model's folder. The key is `key`."""
    folders = {name: getattr(run, "folder", run) for name, run in runs.items()}
    models = offer({name: Trained.open(open_run_or_model(folder), print) for name, folder in folders.items()})
    start_all(models, len(runs))
    with socket.create_server(("127.0.0.1", 0)) as listener, Worker(print) as worker:
        server = Server(app.Routes(models, worker), Access("key"), (stop := threading.Event()).is_set)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        port = listener.getsockname()[1]
        address = {"client": client_for(port), "port": port, "url": f"http://127.0.0.1:{port}/v1"}
        try:
            yield SimpleNamespace(**address, runs=runs, models={x.name: x for x in models})
        finally:
            stop.set()
            thread.join()


def real_template(name):
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def save_long_model(folder, template=None):
    """A random model with room for tools and passages. Unless another is given, its template has calls in JSON."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template or real_template("qwen2_5")
    return save_tiny_model(folder, tokenizer=tokenizer, max_position_embeddings=4096, num_hidden_layers=1)


@contextmanager
def mock_api():
    """`answer` gets the last message's content, and gives a text, a whole choice or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append(body)
            server.keys.add(self.headers["Authorization"])
            refused = [name for name in server.refuses if name in body]
            answer = 400 if refused else server.answer(body["messages"][-1]["content"])
            choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
            reply = {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps({"error": refused} if isinstance(answer, int) else reply).encode())

        def log_message(self, *unused):
            pass

    class Mock(ThreadingHTTPServer):
        request_queue_size = 64

    with Mock(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.asked = []
        server.keys = set()
        server.refuses = []
        server.answer = str.upper
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
