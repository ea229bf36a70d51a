"""GCC takes 0.4 s to parse <immintrin.h>, which is most of a small kernel's compile, and tests run hundreds.

GCC reads `NAME.gch` from the include path in place of a file's first header, if it was built for the same CPU
and macros. So the objects are the same bytes, and other widths and compilers parse as ever.
"""

import subprocess

from hostutil.scratch import scratch_folder


def precompile_headers(compiler, folder):
    """Fills `folder` for the include path. Each list is what kernels, or the session's timer, begin with."""
    preludes = [
        (["stdint.h", "stdlib.h", "string.h", "immintrin.h"], [f"-DFM_LANES={compiler.lanes}"]),
        (["stdatomic.h", "stdlib.h", "immintrin.h"], []),
    ]
    for headers, macros in preludes:
        if not (precompiled := folder / f"{headers[0]}.gch").exists():
            with scratch_folder(folder) as scratch:
                (scratch / "all.h").write_text("".join(f"#include <{header}>\n" for header in headers))
                subprocess.run([*compiler.command, *macros, scratch / "all.h"], check=True)
                (scratch / "all.h.gch").replace(precompiled)
