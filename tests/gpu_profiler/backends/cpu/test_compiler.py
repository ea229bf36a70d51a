import ctypes
import platform

import pytest

from gpu_profiler.backends.cpu.compiler import ISAS, CompileError, find_compiler
from hostutil.errors import FusemineError

HAS_AVX2 = "int {name}(void) {{\n#ifdef __AVX2__\nreturn 1;\n#endif\nreturn 0; }}"


def test_a_library_is_built_once_and_always_the_same(tmp_path):
    sources = ["int half(void) { return 21; }", "int half(void); int whole(void) { return 2 * half(); }"]
    library = find_compiler().build(sources, tmp_path / "a")
    built_at = library.stat().st_mtime_ns
    assert ctypes.CDLL(library).whole() == 42
    assert find_compiler().build(sources, tmp_path / "a").stat().st_mtime_ns == built_at
    assert find_compiler().build(sources, tmp_path / "b").read_bytes() == library.read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the portable build is for x86-64")
def test_each_instruction_set_gets_its_own_extensions_whatever_cc_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -mavx512vbmi")
    compilers = [find_compiler().for_isa(isa) for isa in ISAS]
    assert [each.lanes for each in compilers] == [4, 8, 16]
    assert not {"SSE3", "AVX"} & compilers[0].macros and "AVX512VBMI" not in compilers[2].macros
    units = [(each, HAS_AVX2.format(name=each.isa)) for each in compilers[:2]]
    library = ctypes.CDLL(compilers[1].baseline.build([HAS_AVX2.format(name="check")], tmp_path, units))
    assert (library.check(), library.sse2(), library.avx2()) == (0, 0, 1)


def test_a_unit_is_compiled_once_and_gives_the_same_bytes_from_the_cache(tmp_path):
    one, two = "int one(void) { return 1; }", "int two(void) { return 2; }"
    find_compiler().build([one], tmp_path / "warm")
    [first] = (tmp_path / "warm").rglob("*.o")
    built_at = first.stat().st_mtime_ns
    warm, cold = (find_compiler().build([two, one], tmp_path / name) for name in ("warm", "cold"))
    assert (first.stat().st_mtime_ns, warm.read_bytes()) == (built_at, cold.read_bytes())


def test_a_bad_source_fails_alone_and_leaves_nothing(tmp_path):
    good, bad = find_compiler().build_each(["int one(void) { return 1; }", "int nonsense("], tmp_path)
    assert isinstance(bad, CompileError)
    assert "nonsense" in str(bad)
    assert sorted(file.name for file in good.parent.iterdir()) == [good.name, f"{good.name}.sha256"]


def test_a_build_stops_at_its_timeout(tmp_path):
    with pytest.raises(TimeoutError):
        find_compiler().build_each(["int one(void) { return 1; }"], tmp_path, timeout_s=0)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("environment", [{"PATH": "", "CC": ""}, {"CC": "no-such-cc"}, {"CC": "false"}])
def test_without_a_compiler_the_message_says_what_to_install(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FusemineError, match="apt install"):
        find_compiler()
