// A TVM RPC server for boards without Python. It listens on loopback only.
//
//   board_server FOLDER PORT CLIENT_PORT TRACKER_ADDRESS TRACKER_PORT KEY DESCRIPTION
//   board_server --features
//
// PORT 0 takes any free port, and CLIENT_PORT 0 means that clients reach PORT directly. Each
// session is a child process, which keeps its uploads under FOLDER.
// Standard input is a lifeline: when it closes or falls silent, the server removes FOLDER and ends.

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdio>
#include <filesystem>
#include <optional>

#include "cpu.h"
#include "listing.h"
#include "wire.h"

namespace tvm_ext {
namespace {

namespace ffi = tvm::ffi;
namespace fs = std::filesystem;

constexpr int32_t kRpcMagic = 0xFF271, kRpcMismatch = kRpcMagic + 2;
constexpr int kHandshakeSeconds = 3, kPollMilliseconds = 100;
constexpr double kLifelineSeconds = 60;

volatile sig_atomic_t stop_requested = 0;

struct Settings {
  fs::path folder;
  std::string key, description;
};

template <typename Callable>
void Define(const char* name, Callable callable) {
  ffi::Function::SetGlobal(name, ffi::Function::FromTyped(callable), /*override=*/true);
}

// The child's side of a session.
void AnswerCalls(const Socket& client, const fs::path& uploads, const Settings& settings) {
  fs::create_directories(uploads);
  Define("tvm.rpc.server.workpath", [=](std::string name) { return (uploads / name).string(); });
  Define("tvm.rpc.server.load_module", [=](std::string name) {
    if (fs::path(name).extension() != ".so") {
      TVM_FFI_THROW(ValueError) << "This board has no linker: upload a .so, not " << name;
    }
    return ffi::Module::LoadFromFile((uploads / name).string());
  });
  Define("tvm_ext.board.description", [&] { return settings.description; });
  UseAllCores();
  ffi::Function::GetGlobalRequired("rpc.ServerLoop")(client.fd());
}

// One client's turn. Its code runs in a child, so that a crash or an endless loop ends only that.
class Session {
 public:
  Session(Socket client, double limit_seconds, const Settings& settings)
      : client_(std::move(client)), limit_(limit_seconds), uploads_(settings.folder / "session") {
    client_.SetTimeout(0);
    pid_t server = getpid();
    child_ = fork();
    if (child_ < 0) throw WireError("cannot fork");
    if (child_ > 0) return;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != server) _exit(1);
    for (int number : {SIGSEGV, SIGTERM, SIGINT, SIGHUP}) signal(number, SIG_DFL);
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    try {
      AnswerCalls(client_, uploads_, settings);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "session failed: %s\n", error.what());
      _exit(1);
    }
    _exit(0);
  }

  Session(const Session&) = delete;

  ~Session() {
    Kill();
    std::error_code ignored;
    fs::remove_all(uploads_, ignored);
  }

  int fd() const { return client_.fd(); }

  // Whether the child has ended or run out of time. If so, the client has been told why.
  bool IsOver() {
    int status;
    if (waitpid(child_, &status, WNOHANG) == child_) {
      child_ = 0;
      if (WIFSIGNALED(status)) {
        Report(std::string("The session crashed: ") + strsignal(WTERMSIG(status)));
      }
      return true;
    }
    if (limit_ <= 0 || SecondsSince(started_) < limit_) return false;
    Kill();
    Report("RPCSessionTimeoutError: the session reached its time limit");
    return true;
  }

 private:
  void Kill() {
    if (child_ <= 0) return;
    kill(child_, SIGKILL);
    while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) continue;
    child_ = 0;
  }

  void Report(const std::string& message) {
    client_.SetTimeout(1);
    try {
      ffi::Function::GetGlobalRequired("rpc.ReturnException")(client_.fd(), message);
    } catch (const std::exception&) {
      // The client has left already.
    }
  }

  Socket client_;
  double limit_;
  fs::path uploads_;
  pid_t child_ = 0;
  Clock::time_point started_ = Clock::now();
};

// Checks a greeting, "client:TICKET[ -timeout=SECONDS]", and gives its time limit (0 for none).
double Greet(const Socket& client, Listing& listing, const std::string& key) {
  if (client.ReceiveInt() != kRpcMagic) throw WireError("not an RPC client");
  std::istringstream words(client.ReceiveString());
  std::string word;
  words >> word;
  const std::string role = "client:", timeout = "-timeout=";
  if (word.rfind(role, 0) != 0 || !listing.Redeem(word.substr(role.size()))) {
    client.SendInt(kRpcMismatch);
    throw WireError("wrong ticket");
  }
  double limit = 0;
  while (words >> word) {
    if (word.rfind(timeout, 0) == 0) limit = std::atof(word.c_str() + timeout.size());
  }
  client.SendInt(kRpcMagic);
  client.SendString("server:" + key);
  return limit;
}

void Serve(const Socket& listener, Listing& listing, const Settings& settings) {
  std::optional<Session> session;
  bool announced = false;
  for (Clock::time_point heard = Clock::now(); !stop_requested;) {
    listing.Refresh(/*free=*/!session);
    if (!announced && listing.offered()) {
      std::printf("TVM_EXT ready %d\n", listener.port());
      std::fflush(stdout);
      announced = true;
    }

    // A child that is stuck in a kernel cannot notice that its client has left.
    pollfd events[] = {{STDIN_FILENO, POLLIN, 0},
                       {listener.fd(), POLLIN, 0},
                       {session ? session->fd() : -1, POLLRDHUP, 0}};
    if (poll(events, 3, kPollMilliseconds) < 0) continue;
    auto& [lifeline, caller, hangup] = events;

    if (lifeline.revents) {
      char beats[256];
      if (read(STDIN_FILENO, beats, sizeof beats) <= 0) return;
      heard = Clock::now();
    }
    if (SecondsSince(heard) > kLifelineSeconds) return;
    if (session && (hangup.revents || session->IsOver())) session.reset();
    if (caller.revents) {
      try {
        Socket client = listener.Accept(kHandshakeSeconds);
        double limit = Greet(client, listing, settings.key);
        session.emplace(std::move(client), limit, settings);
      } catch (const WireError&) {
        // A stray or late caller costs nothing but its own connection.
      }
    }
  }
}

int Main(const std::vector<std::string>& args) {
  if (args.size() == 1 && args[0] == "--features") {
    for (const std::string& feature : CpuFeatures()) std::printf("%s ", feature.c_str());
    return 0;
  }
  if (args.size() != 7) throw std::runtime_error("expected seven arguments");
  Settings settings{args[0], args[5], args[6]};

  signal(SIGPIPE, SIG_IGN);
  for (int number : {SIGTERM, SIGINT, SIGHUP}) signal(number, [](int) { stop_requested = 1; });
  rlimit no_core_files{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);

  Socket listener = Socket::ListenOnLoopback(std::stoi(args[1]));
  std::string client_port = args[2] == "0" ? std::to_string(listener.port()) : args[2];
  Listing listing({args[3], args[4], settings.key, client_port, settings.description});
  Serve(listener, listing, settings);
  std::error_code ignored;
  fs::remove_all(settings.folder, ignored);
  return 0;
}

}  // namespace
}  // namespace tvm_ext

int main(int argc, char** argv) {
  try {
    return tvm_ext::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "board_server: %s\n", error.what());
    return 1;
  }
}
