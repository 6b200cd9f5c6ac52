// The table of Grams in device memory: how it gets there, and how a block finds its place in it.
//
// It travels in a kernel's parameters, because a copy from the host's pageable memory may wait for
// the device.
#pragma once

#include "cuda/arguments.h"
#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

static __global__ void __launch_bounds__(kThreads)
    upload_kernel(const __grid_constant__ UploadArguments arguments) {
  static_assert(UploadArguments::kCapacity <= kThreads, "a thread writes one piece");
  const unsigned piece = thread_index();
  if (piece < arguments.count) store_global(arguments.to + piece, arguments.pieces[piece]);
}

// The Gram that owns stretch or slice `number`. `first(gram)` points at the number of its first.
template <class First>
NTKIT_DEVICE const GramJob* find_gram(const Table& table, int number, const First& first) {
  int found = 0;
  for (int beyond = table.count; beyond - found > 1;) {
    const int middle = (found + beyond) / 2;
    if (load_global(first(table.grams + middle)) <= number) {
      found = middle;
    } else {
      beyond = middle;
    }
  }
  return table.grams + found;
}

NTKIT_DEVICE const GramJob* gram_of_stretch(const Table& table, int stretch) {
  return find_gram(table, stretch, [](const GramJob* gram) { return &gram->first_stretch; });
}

// A run of a panel's steps.
struct Span {
  int first, steps;
};

// A pass's part of the panels by row.
NTKIT_DEVICE Span span_of_pass(const Table& table, int pass) {
  const int first = pass == 0 ? 0 : load_global(table.ends + pass - 1);
  return {first, load_global(table.ends + pass) - first};
}

// Whether this is a later pass, and the survey has left it no term.
NTKIT_DEVICE bool is_needless(const ProductArguments& arguments) {
  return arguments.pass != 0 && span_of_pass(arguments.table, arguments.pass).steps == 0;
}

}  // namespace ntkit::cuda
