#include "cuda/schedule.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/panel.h"

namespace ntkit::cuda {
namespace {

// Estimates, in the time of one step: of starting a block and storing its tile, and of combining.
constexpr Index kBlockCost = 4, kCombiningCost = 8;
constexpr Index kMostRoom = Index{1} << 30;  // It keeps a place within a slice below 2^32.

Index working_tiles(Index rows, Index columns, bool symmetric, const Capacity& capacity) {
  const Index down = divide_up(rows, capacity.tile_rows);
  const Index across = divide_up(columns, capacity.tile_columns);
  if (!symmetric) return down * across;
  return down * (down - 1) / 2 * (capacity.tile_rows / capacity.tile_columns) + across;
}

// Cuts the Grams of one level into slices.
class Cutter {
 public:
  Cutter(std::vector<GramJob>& grams, int pass, Level level)
      : grams_(grams), pass_(pass), level_(level) {
    for (const GramJob& gram : grams) steps_ += gram.level == level ? gram.steps : 0;
  }

  // Makes the cut that should finish soonest, of at most `most` slices, and returns their number.
  // Grams by sample are always stored, and those by row only if that beats the fused kernel.
  Index choose(Index tiles, Index multiprocessors, Index most) {
    Index best = level_ == kBySample ? steps_ : 0;
    Index soonest = level_ == kBySample ? INT64_MAX : steps_ + kBlockCost - kCombiningCost;
    for (Index length = steps_; length > 0 && tiles < multiprocessors; length = length * 7 / 8) {
      const auto [slices, longest] = cut(length);
      if (slices > most) break;
      // Blocks that must queue share the work out evenly, but for about half of one at the end.
      const Index block = longest + kBlockCost, work = tiles * (steps_ + slices * kBlockCost);
      const Index time = tiles * slices <= multiprocessors
                             ? block
                             : greater(block, work / multiprocessors + block / 2);
      if (time < soonest) soonest = time, best = length;
    }
    return cut(best).first;
  }

 private:
  // Makes slices of at most `length` steps, or none if that is zero. Returns their number, and the
  // steps of the longest. Terms that fit stay whole and together, which leaves less to store.
  std::pair<Index, Index> cut(Index length) {
    Index slices = 0, longest = 0, joined = 0;
    Cut* group = nullptr;
    for (std::size_t index = 0; index < grams_.size(); ++index) {
      const GramJob &features = grams_[index / 2 * 2], &backprops = grams_[index / 2 * 2 + 1];
      GramJob& gram = grams_[index];
      Cut& own = gram.cuts[pass_];
      own.before[level_] = static_cast<int>(slices);
      const Index term = Index{features.steps} + backprops.steps;
      const bool whole = features.level == kByRow && term <= length;
      if (!whole || (&gram == &features && joined + term > length)) group = nullptr;
      if (gram.level != level_) continue;

      if (group != nullptr) {
        own.slices = own.grams = 0;
        ++group->grams;
        joined += gram.steps;
      } else {
        own.slices = length == 0 ? 0 : static_cast<int>(divide_up(gram.steps, length));
        own.grams = 1;
        joined = divide_up(gram.steps, greater(own.slices, 1));
        if (whole) group = &own;
      }
      slices += own.slices;
      longest = greater(longest, joined);
    }
    return {slices, longest};
  }

  std::vector<GramJob>& grams_;
  int pass_;
  Level level_;
  Index steps_ = 0;
};

// The side of equal parts of `samples`, each of whole pairs of strips and of at most `most` pairs.
Index patch_side(Index samples, Index most) {
  const Index pairs = divide_up(samples, kPairRows);
  return lesser(divide_up(pairs, divide_up(pairs, greater(most, 1))) * kPairRows, samples);
}

}  // namespace

Schedule make_schedule(const Product& product, std::vector<GramJob>& grams, int pass,
                       const Capacity& capacity) {
  const Rows &rows = product.result.rows, &columns = product.result.columns;
  Index room = lesser(capacity.room, kMostRoom) / capacity.sum_bytes;  // In entries.
  Schedule schedule{rows.samples, columns.samples, 1, {}, 0, 0};

  // A patch is as large as leaves room for its shared Grams, and square unless the result is thin.
  const Index shared = std::count_if(grams.begin(), grams.end(),
                                     [](const GramJob& gram) { return gram.level == kBySample; });
  if (shared > 0) {
    const Index squares = room / shared / (kPairRows * kPairRows);
    const auto side = greater(static_cast<Index>(std::sqrt(squares)), 1);
    const Index across = lesser(side, divide_up(columns.samples, kPairRows));
    schedule.patch_rows = patch_side(rows.samples, product.symmetric ? side : squares / across);
    schedule.patch_columns =
        product.symmetric
            ? schedule.patch_rows
            : patch_side(columns.samples, squares / divide_up(schedule.patch_rows, kPairRows));
    const Index down = divide_up(rows.samples, schedule.patch_rows);
    schedule.patches = product.symmetric
                           ? down * (down + 1) / 2
                           : down * divide_up(columns.samples, schedule.patch_columns);
  }

  for (const Level level : {kBySample, kByRow}) {
    const Index height = schedule.patch_rows * (level == kByRow ? rows.outputs : 1);
    const Index width = schedule.patch_columns * (level == kByRow ? columns.outputs : 1);
    const Index tiles = working_tiles(height, width, product.symmetric, capacity);
    StorePlan& store = schedule.stores[level];
    store.pitch = round_up(width, kPairRows);
    store.entries = round_up(height, kPairRows) * store.pitch;
    // Grams by sample leave half of the room to those by row, which only a whole result may cut.
    const Index allowed = level == kBySample ? room / 2 : schedule.patches == 1 ? room : 0;
    store.slices =
        Cutter(grams, pass, level).choose(tiles, capacity.multiprocessors, allowed / store.entries);
    room -= store.slices * store.entries;
    schedule.bytes += store.slices * store.entries * capacity.sum_bytes;
    schedule.blocks = tiles * greater(store.slices, 1);
  }
  return schedule;
}

}  // namespace ntkit::cuda
