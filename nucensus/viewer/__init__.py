"""The local web application behind ``nucensus view``. It does not import torch."""
