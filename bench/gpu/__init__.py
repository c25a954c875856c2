"""Check and time tapetum on one GPU. Only `weights`, `bandwidth` and `peer` import `torch`, and only in workers."""

import importlib
import importlib.util

# `reference` imports `httpx`. By its version, `transformers` installs either that or its successor.
if importlib.util.find_spec("httpx") is None:
    importlib.import_module("httpx2").alias_httpx()
