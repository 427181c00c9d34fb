// Values that are slow to make, and that several threads want at the same time.

#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace jaxdnn {

template <typename Value>
class OncePerKey {
 public:
  // The first caller for a key runs `make`, and the others for that key wait for its result. If it
  // throws, the next one tries.
  template <typename Make>
  Value Get(const std::string& key, Make make) {
    Entry& entry = EntryOf(key);
    std::lock_guard lock(entry.mutex);
    if (!entry.value) entry.value = make();
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Entry& EntryOf(const std::string& key) {
    std::lock_guard lock(mutex_);
    return entries_[key];
  }

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace jaxdnn
