"""Stack memory beyond what TVM grants a buffer."""

from tvm import tirx

#: TVM puts a buffer of this many bytes or more on the heap. An annotation would prevent that, but
#: `StorageRewrite` drops it.
TVM_LIMIT = 1024
#: Of the things that `tvm_stack_alloca` can make room for, only this one is aligned for vectors.
_KIND, _KIND_BYTES = "tensormap", 128


def declare(buffer: tirx.Buffer, size: int) -> tirx.Stmt:
    """A statement that gives `buffer` its `size` bytes in the stack frame."""
    room = tirx.tvm_stack_alloca(_KIND, -(-size // _KIND_BYTES))
    return tirx.DeclBuffer(
        buffer, data=tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), room)
    )
