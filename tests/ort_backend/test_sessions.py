import numpy as np
import pytest

from ort_backend.sessions import RuntimeRefusal, open_session, run, session_options
from tests.ort_backend.applied import model_of

LOOP = """g (float[1] x, int64 trips, bool go) => (float[1] y) {
    y = Loop(trips, go, x) <body = step (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c)
        w = Neg(v)
    }>
}"""


def test_a_loop_is_stopped_at_the_limit_and_the_session_still_runs():
    session = open_session(model_of(LOOP).SerializeToString(), session_options("none"))
    feeds = {"x": np.ones(1, np.float32), "go": np.array(True)}
    with pytest.raises(RuntimeRefusal, match="a Loop may be endless"):
        run(session, feeds | {"trips": np.array(10**7, np.int64)}, limit_s=0.01)
    assert run(session, feeds | {"trips": np.array(3, np.int64)}, limit_s=300)["y"].tolist() == [-1]
