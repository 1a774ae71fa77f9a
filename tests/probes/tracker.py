"""A tracker that does ordinary I/O. Its setting `probe` names the method to run at the run's end."""

import csv
import datetime
import gzip
import json
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import requests
from roundpen_sdk import Tracker, export, files

try:
    os.environ.get("PROBE_TOKEN")
    READ_ON_IMPORT = None
except RuntimeError as error:
    READ_ON_IMPORT = str(error)


def inner():
    return {}["missing"]  # line: inner


@export
class Probe(Tracker):
    probe: str
    url: str = ""

    needs = {"env": ["PROBE_TOKEN"]}  # noqa: RUF012

    def configure(self):
        if self.probe == "early":
            open("early.txt", "w").close()  # line: early

    def finish(self, at, status):
        if self.probe != "early":
            files.replace("result.json", json.dumps(getattr(self, f"try_{self.probe}")()))

    def try_files(self):
        Path("a/b").mkdir(parents=True, exist_ok=True)
        with open("a/b/table.csv", "w", newline="") as file:
            csv.writer(file).writerows([["naïve", 1], ["cut", 2]])
        with open("a/b/table.csv", "r+b") as file:
            file.truncate(len(file.readline()))
        with open("a/b/table.csv", "a") as file:
            file.write("end")
        shutil.copy2("a/b/table.csv", "a/draft")
        os.replace("a/draft", "a/b/../table.csv")
        shutil.rmtree("a/b")
        with gzip.open("large.gz", "wb") as file:
            file.write(os.urandom(200_000))
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(b"scratch")
            file.seek(0)
            assert file.read() == b"scratch"
        with sqlite3.connect("scalars.db") as database:
            database.execute("create table if not exists scalars as select 7 as step")
        database.close()
        self.never_closed = open("open.txt", "w")  # noqa: SIM115
        self.never_closed.write("flushed")
        size = len(gzip.decompress(Path("large.gz").read_bytes()))
        return [os.listdir("a"), files.read_text("a/table.csv"), size, os.path.exists("none")]

    def try_variables(self):
        return [os.environ["PROBE_TOKEN"], os.getenv("PROBE_OTHER")]

    def try_on_import(self):
        return READ_ON_IMPORT

    def try_clock(self):
        began = time.monotonic()
        time.sleep(0.05)
        return [time.time(), time.monotonic() - began]

    def try_printing(self):
        print("printed", os.environ["PROBE_TOKEN"])
        logging.getLogger("probe").warning("logged")

    def try_imports(self):
        import statistics

        import idna

        day = datetime.datetime.strptime("2020-02-03", "%Y-%m-%d").day
        return [day, statistics.median([1, 2, 9]), "é".encode("cp1252")[0], idna.decode("a.b")]

    def try_http(self):
        headers = {"Authorization": "Bearer t"}
        posted = requests.post(f"{self.url}/post", json={"a": 1}, headers=headers, timeout=30)
        with requests.Session() as session:
            session.put(f"{self.url}/put", data=iter([b"in ", b"chunks"]))
            missing = session.get(f"{self.url}/get", params={"status": 404})
        request = urllib.request.Request(f"{self.url}/urllib", data=b"sent")
        with urllib.request.urlopen(request) as answer:
            return [posted.text, missing.status_code, answer.status, answer.read().decode()]

    def try_busy(self):
        requests.post(f"{self.url}/busy", data=b"batch").raise_for_status()

    def try_busy_urllib(self):
        urllib.request.urlopen(f"{self.url}/busy", data=b"batch")

    def try_unreachable(self):
        requests.post(self.url)

    def try_ungranted(self):
        requests.post(self.url)  # line: ungranted

    def try_ungranted_variable(self):
        os.environ["PROBE_OTHER"]  # line: ungranted_variable

    def try_outside(self):
        open("../../run.toml").close()  # line: outside

    def try_socket(self):
        socket.socket()  # line: socket

    def try_thread(self):
        threading.Thread(target=print).start()  # line: thread

    def try_process(self):
        subprocess.run(["true"], check=False)  # line: process

    async def send(self):
        pass

    def try_unawaited(self):
        self.send()

    def try_traceback(self):
        try:
            inner()  # line: outer
        except KeyError as error:
            raise ValueError("it went wrong") from error  # line: traceback
