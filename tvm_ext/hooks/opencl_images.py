"""Has kernels read through images, which is the only way into an Adreno's first cache.

An image here is a view of an ordinary buffer. The runtime builds the same source with
TVM_EXT_NO_IMAGES for a device that has none, or for a buffer that is beyond their size.
"""

import re

_DEFINITIONS = """#ifndef TVM_EXT_IMAGE
#if defined(__IMAGE_SUPPORT__) && !defined(TVM_EXT_NO_IMAGES)
#define TVM_EXT_IMAGE(type) __read_only image1d_buffer_t
#define TVM_EXT_TEXEL(read, image, at, otherwise) read(image, (int)((at) >> 2))
#else
#define TVM_EXT_IMAGE(type) __global type* restrict
#define TVM_EXT_TEXEL(read, image, at, otherwise) otherwise
#endif
#endif
"""
HEADING = re.compile(r"^__kernel void (\w+)\((.*)\) \{$", re.MULTILINE)
_DECLARATION = re.compile(r"^__kernel void .*;\n", re.MULTILINE)
_WIDENING = "tvm_ext_widen4("


def rewritten(source: str, has_halves: bool) -> str:
    """`source` has one kernel, with vector pointers. `has_halves`: it may use cl_khr_fp16."""
    # All kernels' sources are built as one, and each declares the others as TVM wrote them.
    source = _DECLARATION.sub("", source)
    if not (heading := HEADING.search(source)):
        return source
    head, body, images = source[: heading.end()], source[heading.end() :], []
    for position, parameter in enumerate(heading[2].split(", ")):
        found = re.fullmatch(r"__global (float|half)\* restrict (\w+)", parameter)
        if found and (texels := _through_texels(body, found[1], found[2], has_halves)):
            head = re.sub(
                rf"{re.escape(parameter)}\b", f"TVM_EXT_IMAGE({found[1]}) {found[2]}", head
            )
            body = texels
            images.append(f"{position} {16 if found[1] == 'float' else 8}")
    # The runtime reads this line: each image's place among the parameters, and a texel's bytes.
    listed = f"// Images of {heading[1]}: {' '.join(images)}\n"
    return _DEFINITIONS + listed + head + body if images else source


def _through_texels(body: str, kind: str, name: str, has_halves: bool) -> str | None:
    """`body`, if it does nothing with the buffer but load vectors of four."""
    opening = f"(*(__global {kind}4*)("
    # From the right, so that the places of the uses still to come do not move.
    for use in reversed(list(re.finditer(rf"\b{name}\b", body))):
        start = use.start() - len(opening)
        if not body.startswith(opening, start):
            return None
        end = _after_bracket(body, start)
        at, read = body[use.end() : end - 2].removeprefix(" + "), "read_imagef"
        if body.startswith(" = ", end):
            return None
        if kind == "half" and body.endswith(_WIDENING, 0, start):
            start, end = start - len(_WIDENING), end + 1
        elif kind == "half" and has_halves:
            read = "read_imageh"
        elif kind == "half":
            return None
        body = f"{body[:start]}TVM_EXT_TEXEL({read}, {name}, {at}, {body[start:end]}){body[end:]}"
    return body


def _after_bracket(text: str, start: int) -> int:
    depth = 0
    for mark in re.compile("[()]").finditer(text, start):
        depth += 1 if mark[0] == "(" else -1
        if not depth:
            break
    return mark.end()
