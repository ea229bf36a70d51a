"""GCC takes 0.4 s to parse <immintrin.h>, which is most of a small kernel's compile, and tests run hundreds.

GCC reads `NAME.gch` from the include path in place of a file's first header, if it was built for the same CPU
and macros. So the objects are the same bytes, and other widths and compilers parse as ever.
"""

import subprocess

from hostutil.scratch import scratch_folder


def precompile_headers(compiler, folder):
    """Fills `folder` for the include path. GCC tries each file in a `.gch` that is a folder."""
    kernel = ["stdint.h", "stdlib.h", "string.h", "immintrin.h"]
    preludes = {
        "kernel": (kernel, [f"-DFM_LANES={compiler.lanes}"]),
        "kernel_linked_at_once": (kernel, [f"-DFM_LANES={compiler.lanes}", "-pthread"]),
        "session_timer": (["stdatomic.h", "stdlib.h", "immintrin.h"], []),
    }
    for name, (headers, flags) in preludes.items():
        if not (precompiled := folder / f"{headers[0]}.gch" / name).exists():
            precompiled.parent.mkdir(exist_ok=True)
            with scratch_folder(folder) as scratch:
                (scratch / "all.h").write_text("".join(f"#include <{header}>\n" for header in headers))
                subprocess.run([*compiler.command, *flags, scratch / "all.h"], check=True)
                (scratch / "all.h.gch").replace(precompiled)
