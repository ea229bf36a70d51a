"""The target `inductor_cpu`."""

from inductor_backend.backend import InductorBackend

BACKEND = InductorBackend("cpu")
