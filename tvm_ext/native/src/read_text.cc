// Lets a stock RPC server describe its board. TVM's own download trusts a file's stated size, which
// is wrong for everything in /proc and /sys.

#include <tvm/ffi/function.h>

#include <fstream>
#include <sstream>
#include <string>

// Empty where the file is missing.
static std::string ReadText(std::string path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(read_text, ReadText);
