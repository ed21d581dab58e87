#pragma once

namespace eaves::cpu {

/// From now on, a thread that has used its OpenMP pool for a call stops that pool before it forks, so that any
/// library may use OpenMP in the child. Only for programs with no threadprivate data, which this resets.
void stop_pool_before_forks();

}  // namespace eaves::cpu
