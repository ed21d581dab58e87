// Strided copies, on the map engine.

#include "cuda/engine/map/map.cuh"
#include "cuda/engine/map/transpose.cuh"

namespace eaves::cuda {

void run(const MoveProblem& problem, const Queue& queue) {
  const MapPlan plan = plan_move(problem, queue.info());
  with_width(problem.width, [&]<class T>(std::type_identity<T>) {
    if (plan.transpose) return launch_transpose<T>(problem, *plan.transpose, queue);
    launch_map<T, MapKernels::moves>(Move<T>{}, arrays_of(problem), plan, queue);
  });
}

}  // namespace eaves::cuda
