// Sockets, and the framing of TVM's tracker and RPC handshake: little-endian int32, and strings
// that follow their length.
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

namespace tvm_ext {

// The peer is gone, silent, or speaks another protocol.
struct WireError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Socket {
 public:
  explicit Socket(int fd = -1) : fd_(fd) {}
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket() {
    if (fd_ >= 0) close(fd_);
  }

  // Port 0 takes any free one.
  static Socket ListenOnLoopback(int port) {
    Socket listener(socket(AF_INET, SOCK_STREAM, 0));
    listener.Enable(SOL_SOCKET, SO_REUSEADDR);
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(port);
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (bind(listener.fd_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 ||
        listen(listener.fd_, 16) != 0) {
      throw WireError("cannot listen on port " + std::to_string(port) + ": " + strerror(errno));
    }
    return listener;
  }

  static Socket Connect(const std::string& address, const std::string& port, int timeout_seconds) {
    addrinfo hints{}, *found;
    hints.ai_socktype = SOCK_STREAM;
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    if (getaddrinfo(address.c_str(), port.c_str(), &hints, &found) != 0) {
      throw WireError("bad address " + address);
    }
    Socket peer(socket(found->ai_family, SOCK_STREAM, 0));
    peer.SetTimeout(timeout_seconds);
    peer.Enable(IPPROTO_TCP, TCP_NODELAY);
    int failure = connect(peer.fd_, found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
    freeaddrinfo(found);
    if (failure) throw WireError(strerror(failure));
    return peer;
  }

  Socket Accept(int timeout_seconds) const {
    Socket peer(accept(fd_, nullptr, nullptr));
    peer.SetTimeout(timeout_seconds);
    peer.Enable(IPPROTO_TCP, TCP_NODELAY);
    return peer;
  }

  int fd() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }

  int port() const {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    getsockname(fd_, reinterpret_cast<sockaddr*>(&address), &size);
    return ntohs(address.sin_port);
  }

  // Zero waits for ever.
  void SetTimeout(int seconds) const {
    timeval limit{seconds, 0};
    setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(fd_, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  }

  void SendInt(int32_t value) const { Send(Encode(value)); }
  void SendString(const std::string& text) const { Send(Encode(text.size()) + text); }

  int32_t ReceiveInt() const {
    int32_t value;
    std::memcpy(&value, Receive(sizeof value).data(), sizeof value);
    return value;
  }

  std::string ReceiveString() const {
    int32_t size = ReceiveInt();
    if (size < 0 || size > kLongestString) throw WireError("oversized message");
    return Receive(size);
  }

 private:
  static constexpr int32_t kLongestString = 1 << 20;

  static std::string Encode(int32_t value) {
    return std::string(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void Enable(int level, int option) const {
    int on = 1;
    setsockopt(fd_, level, option, &on, sizeof on);
  }

  void Send(const std::string& bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      done += Progress(send(fd_, bytes.data() + done, bytes.size() - done, MSG_NOSIGNAL));
    }
  }

  std::string Receive(size_t size) const {
    std::string bytes(size, '\0');
    for (size_t done = 0; done < size;) done += Progress(recv(fd_, &bytes[done], size - done, 0));
    return bytes;
  }

  static size_t Progress(ssize_t result) {
    if (result > 0) return result;
    if (result < 0 && errno == EINTR) return 0;
    throw WireError(result == 0 ? "connection closed" : strerror(errno));
  }

  int fd_;
};

}  // namespace tvm_ext
