#include "cuda/select/shortlist.cuh"
#include "cuda/select/warp_list.cuh"

namespace eaves::cuda {
namespace {

using enum TopKProblem::Array;

struct TopKArgs {
  Input x;
  void* values;
  int64_t* indices;
  int k;
  int64_t rows;
  int64_t columns;
  int64_t stride[3];
  SelectPlan plan;
  Indexer<3> offsets;

  template <class Row>
  [[nodiscard]] EAVES_DEVICE Row row(const Offsets<3>& at) const {
    return Row(x, at[kX], columns, stride[kX], plan.column_bits);
  }

  /// The value is copied, since its key has lost the sign of a zero and the bits of a NaN.
  template <class Row>
  EAVES_DEVICE void write(const Row& from, const Offsets<3>& at, int place, typename Row::Column column) const {
    indices[at[kIndices] + place * stride[kIndices]] = column;
    from.copy(column, values, at[kValues] + place * stride[kValues]);
  }
};

template <class Row>
__global__ void __launch_bounds__(most_crew_threads(Row::kForm), 1)
    top_k_by_crews(const __grid_constant__ TopKArgs args) {
  const Crew crew(args.plan);
  const Row row = args.row<Row>(args.offsets(crew.row()));
  Shortlist shortlist(crew, row);
  admit_next_kernel();
  begin_kernel();
  if (args.k == 1 || args.k <= args.plan.most_bounded) shortlist.survey();
  if (args.k == 1) {
    const auto peak = shortlist.peak();
    if (crew.leads() && thread_index() == 0)
      args.write(row, args.offsets(crew.row()), 0, shortlist.first_in(peak));
    return;
  }
  const auto* ranks = shortlist.first(args.k);
  if (ranks == nullptr || thread_index() >= args.k) return;
  const Offsets<3> at = args.offsets(crew.row());
  for (int place = thread_index(); place < args.k; place += block_threads()) {
    args.write(row, at, place, row.column_in(ranks[place]));
  }
}

/// A warp holds a row in registers, and finds the next in rank k times.
template <class Row, int Packs>
__global__ void __launch_bounds__(kWarpRowThreads) top_k_by_warps(const __grid_constant__ TopKArgs args) {
  // So few columns fit in the dead bits of a 16-bit value's key.
  constexpr int kColumns = Packs * kWarp * Row::kLength;
  constexpr bool kOneWord = kColumns <= 1 << Row::kDeadBits;
  constexpr int kKeyShift = kOneWord ? 0 : Row::kKeyBits;
  using Rank = std::conditional_t<kOneWord, typename Row::Key, typename Row::Rank>;

  const int64_t index = block_index() * (kWarpRowThreads / kWarp) + warp_index();
  const Offsets<3> at = args.offsets(index);
  const Row row = args.row<Row>(at);
  admit_next_kernel();
  begin_kernel();
  if (index >= args.rows) return;
  Rank ranks[Packs][Row::kLength] = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const int pack = p * kWarp + lane_index();
    // Columns past the row hold -inf and come last, so they are never among the first k. Those before it are
    // made to come last too.
    each_pack<1>(row, pack, pack + 1, 1, [&](const auto& values, auto column) {
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        const Rank key = Rank{Row::whole_key_of(values[i])} << kKeyShift;
        ranks[p][i] = (key & ~Rank{kColumns - 1}) | (~(column + i) & (kColumns - 1));
      }
    });
  }
  Rank last = 0;
  Rank own = 0;
  for (int place = 0; place < args.k; ++place) {
    // The subtraction wraps, which puts the ranks under the last one above all others.
    Rank next = 0;
#pragma unroll
    for (int i = 0; i < Packs * Row::kLength; ++i)
      next = std::max<Rank>(next, ranks[i / Row::kLength][i % Row::kLength] - last);
    last += max_of_lanes(next);
    if (place == lane_index()) own = last;
  }
  if (lane_index() < args.k) args.write(row, at, lane_index(), static_cast<int>(~own & (kColumns - 1)));
}

template <class Row>
__global__ void __launch_bounds__(kWarpRowThreads, 8) top_k_by_lists(const __grid_constant__ TopKArgs args) {
  const int64_t index = block_index() * (kWarpRowThreads / kWarp) + warp_index();
  const Offsets<3> at = args.offsets(index);
  const Row row = args.row<Row>(at);
  admit_next_kernel();
  begin_kernel();
  if (index >= args.rows) return;
  WarpList<Row>::first(row, args.k, Crew::shared<std::byte>(warp_index() * args.plan.warp_bytes),
                       [&](int place, int column) { args.write(row, at, place, column); });
}

}  // namespace

void run(const TopKProblem& problem, const Queue& queue) {
  const SelectPlan plan = plan_top_k(problem, queue.info());
  const auto& stride = problem.column_stride;
  const TopKArgs args{.x = problem.x,
                      .values = problem.values,
                      .indices = problem.indices,
                      .k = problem.k,
                      .rows = problem.rows.count(),
                      .columns = problem.columns,
                      .stride = {stride[kX], stride[kValues], stride[kIndices]},
                      .plan = plan,
                      .offsets = Indexer(problem.rows)};
  with_row(plan, problem.x.type, [&]<class Row>(std::type_identity<Row>) {
    if (plan.lane_packs == 1) return launch(top_k_by_warps<Row, 1>, plan.grid, queue, args);
    if (plan.lane_packs == 2) return launch(top_k_by_warps<Row, 2>, plan.grid, queue, args);
    if constexpr (Row::kForm == RowForm::packed) {
      if (plan.driver == SelectDriver::warp_list) return launch(top_k_by_lists<Row>, plan.grid, queue, args);
    }
    launch(top_k_by_crews<Row>, plan.grid, queue, args);
  });
}

}  // namespace eaves::cuda
