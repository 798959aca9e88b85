"""Everything that patches TVM or uses its private names. tests/test_tvm_*.py check each one."""
