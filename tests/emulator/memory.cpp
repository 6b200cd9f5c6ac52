#include "memory.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

namespace emulator {
namespace {

constexpr unsigned kSeveral = ~0u;

// The last accesses to four bytes. Two threads race if, with no barrier between them, one writes
// what the other reads or writes; whichever happens to run first.
struct History {
  std::uint64_t written, read;  // Epochs.
  unsigned writer, reader;
  bool in_flight;
};

struct Copy {
  std::uint32_t to;
  const void* from;
  std::uint64_t group;
  Site site;
};

struct Copies {
  std::vector<Copy> in_flight;
  std::uint64_t committed = 0;
};

struct Access {
  Site site;
  unsigned lane, at, bytes;
};

std::vector<std::byte> shared;
std::vector<History> history;
std::vector<Copies> copies;
std::vector<Access> accesses;

void touch(std::uint32_t at, unsigned bytes, bool write, const Site& site) {
  if ((at & (bytes - 1)) != 0) fault("misaligned shared access", site);
  if (std::size_t{at} + bytes > shared.size()) fault("shared access out of bounds", site);
  const unsigned self = current_thread;
  for (unsigned word = at / 4; word * 4 < at + bytes; ++word) {
    History& last = history[word];
    if (last.in_flight) fault("race with a copy that has not landed", site);
    if (last.written == epoch && last.writer != self) fault("race with a write", site);
    if (write) {
      if (last.read == epoch && last.reader != self) fault("race with a read", site);
      last.written = epoch;
      last.writer = self;
    } else {
      last.reader = last.read == epoch && last.reader != self ? kSeveral : self;
      last.read = epoch;
    }
  }
  if (settings.count_banks) accesses.push_back({site, self % 32, at, bytes});
}

}  // namespace

void check_global(const void* address, std::size_t bytes, std::size_t alignment, bool write,
                  const Site& site) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  if ((at & (alignment - 1)) != 0) fault("misaligned global access", site);
  const auto allows = [&](const Region& region) {
    return region.begin <= at && at + bytes <= region.end && (region.writable || !write);
  };
  if (std::none_of(regions.begin(), regions.end(), allows)) {
    fault(write ? "global write out of bounds" : "global read out of bounds", site);
  }
}

void reset_shared_memory(unsigned bytes, unsigned threads) {
  shared.assign(bytes, std::byte{0xff});
  history.assign((bytes + 3) / 4, {});
  copies.resize(threads);
  for (Copies& own : copies) own.in_flight.clear();
  accesses.clear();
}

const std::byte* read_shared(std::uint32_t at, unsigned bytes, const Site& site) {
  touch(at, bytes, false, site);
  return shared.data() + at;
}

std::byte* write_shared(std::uint32_t at, unsigned bytes, const Site& site) {
  touch(at, bytes, true, site);
  return shared.data() + at;
}

void begin_copy(std::uint32_t to, const void* from, const Site& site) {
  check_global(from, 16, 16, false, site);
  std::memset(write_shared(to, 16, site), 0xff, 16);
  for (unsigned word = to / 4; word < to / 4 + 4; ++word) history[word].in_flight = true;
  Copies& own = copies[current_thread];
  own.in_flight.push_back({to, from, own.committed, site});
}

void commit_copies() { ++copies[current_thread].committed; }

void land_copies(unsigned pending) {
  Copies& own = copies[current_thread];
  auto copy = own.in_flight.begin();
  for (; copy != own.in_flight.end() && copy->group + pending < own.committed; ++copy) {
    std::memcpy(shared.data() + copy->to, copy->from, 16);
    std::fill_n(history.begin() + copy->to / 4, 4, History{epoch, 0, current_thread, 0, false});
  }
  own.in_flight.erase(own.in_flight.begin(), copy);
}

void require_no_copy_in_flight() {
  const std::vector<Copy>& left = copies[current_thread].in_flight;
  if (!left.empty()) fault("the thread ended before its copy landed", left.front().site);
}

// A request is each lane's nth access at one site. It is served 128 bytes' worth of lanes at a
// time, and each such phase takes a pass for every distinct word in its fullest bank.
void tally_bank_conflicts() {
  std::map<std::pair<std::string, unsigned>, unsigned> turns;
  std::map<std::pair<std::string, unsigned>, std::vector<Access>> requests;
  for (const Access& access : accesses) {
    const std::string site = access.site.text();
    requests[{site, turns[{site, access.lane}]++}].push_back(access);
  }
  accesses.clear();
  for (const auto& [key, lanes] : requests) {
    std::set<unsigned> words[4][32];
    for (const Access& access : lanes) {
      const unsigned phase = access.lane * std::max(access.bytes, 4u) / 128;
      for (unsigned word = access.at / 4; word * 4 < access.at + access.bytes; ++word) {
        words[phase][word % 32].insert(word);
      }
    }
    auto& [made, extra] = counts.banks[key.first];
    ++made;
    for (const auto& phase : words) {
      std::size_t passes = 1;
      for (const auto& bank : phase) passes = std::max(passes, bank.size());
      extra += passes - 1;
    }
  }
}

}  // namespace emulator
