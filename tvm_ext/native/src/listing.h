// A board's entry in TVM's tracker.
//
// The board offers a one-time ticket. The tracker hands it to one client, who shows it to the
// board. An entry lasts as long as the connection that made it.
#pragma once

#include <chrono>
#include <random>
#include <string>

#include "wire.h"

namespace tvm_ext {

using Clock = std::chrono::steady_clock;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Listing {
 public:
  struct Entry {
    std::string tracker_address, tracker_port;
    std::string key;          // Needs no escaping in JSON.
    std::string port;         // On the clients' loopback: the near end of the tunnel, if any.
    std::string description;  // JSON.
  };

  explicit Listing(Entry entry) : entry_(std::move(entry)) {}

  // Does what is due: connects, offers a ticket if the board is `free`, or replaces a lost one.
  void Refresh(bool free) {
    bool must_offer = free && ticket_.empty() && tracker_.is_open();
    if (!must_offer && SecondsSince(refreshed_) < kRefreshSeconds) return;
    try {
      if (!tracker_.is_open()) Register();
      if (free && (ticket_.empty() || TicketIsLost())) Offer();
    } catch (const WireError&) {
      tracker_ = Socket();
      ticket_.clear();
    }
    refreshed_ = Clock::now();
  }

  bool offered() const { return !ticket_.empty(); }

  // Whether `ticket` is the current one, which is then used up.
  bool Redeem(const std::string& ticket) {
    if (!offered() || ticket != ticket_) return false;
    ticket_.clear();
    return true;
  }

 private:
  static constexpr int32_t kMagic = 0x2F271;
  static constexpr int kPut = 3, kUpdateInfo = 5, kPendingTickets = 7;
  static constexpr int kReplySeconds = 10;
  static constexpr double kRefreshSeconds = 0.5, kClaimSeconds = 4;

  std::string Ask(int code, const std::string& arguments = "") {
    tracker_.SendString("[" + std::to_string(code) + arguments + "]");
    return tracker_.ReceiveString();
  }

  void Register() {
    tracker_ = Socket::Connect(entry_.tracker_address, entry_.tracker_port, kReplySeconds);
    tracker_.SendInt(kMagic);
    if (tracker_.ReceiveInt() != kMagic) throw WireError("not a tracker");
    Ask(kUpdateInfo, R"(,{"key":"server:)" + entry_.key + R"(","addr":["127.0.0.1",)" +
                         entry_.port + R"(],"tvm_ext":)" + entry_.description + "}");
  }

  void Offer() {
    std::random_device random;
    ticket_ = entry_.key + ":" + std::to_string(uint64_t{random()} << 32 | random());
    Ask(kPut, ",\"" + entry_.key + "\",[" + entry_.port + ",\"" + ticket_ + R"("],"127.0.0.1")");
    seen_waiting_ = Clock::now();
  }

  // A client that takes the ticket and then dies would otherwise hold the board for ever.
  bool TicketIsLost() {
    if (Ask(kPendingTickets).find('"' + ticket_ + '"') != std::string::npos) {
      seen_waiting_ = Clock::now();
    }
    return SecondsSince(seen_waiting_) > kClaimSeconds;
  }

  Entry entry_;
  Socket tracker_;
  std::string ticket_;
  Clock::time_point refreshed_, seen_waiting_;
};

}  // namespace tvm_ext
