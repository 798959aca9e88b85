"""What `import tvm_ext` installs into TVM."""
