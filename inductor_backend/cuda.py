"""The target `inductor_cuda`."""

from inductor_backend.backend import InductorBackend

BACKEND = InductorBackend("cuda")
