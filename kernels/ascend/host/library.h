// A shared library that is opened, and whose functions are looked up, at first use.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

namespace mamba2 {

class Library {
 public:
  // `remedy` tells the user what to install when the library or one of its symbols is missing.
  constexpr Library(const char* file, const char* remedy) : file_(file), remedy_(remedy) {}

  // The symbol's address, or null and the reason.
  void* find(const char* symbol, std::string* why_not);

 private:
  const char* file_;
  const char* remedy_;
  std::mutex mutex_;
  void* handle_ = nullptr;  // never closed: queued work may still call into it
};

[[noreturn]] void fail(const std::string& op, const std::string& what);

template <class Signature>
class Function {
 public:
  constexpr Function(Library& library, const char* symbol) : library_(library), symbol_(symbol) {}

  const char* name() const { return symbol_; }

  // For a feature that we can do without: null when the function is missing.
  Signature* optional(std::string* why_not = nullptr) {
    Signature* address = address_.load(std::memory_order_acquire);
    if (address == nullptr) {
      address = reinterpret_cast<Signature*>(library_.find(symbol_, why_not));
      address_.store(address, std::memory_order_release);
    }
    return address;
  }

  // Throws, naming `op`, when the function is missing.
  Signature* required(const std::string& op) {
    std::string why_not;
    Signature* address = optional(&why_not);
    if (address == nullptr) fail(op, why_not);
    return address;
  }

 private:
  Library& library_;
  const char* symbol_;
  std::atomic<Signature*> address_{nullptr};
};

}  // namespace mamba2
