#pragma once

#include <stdexcept>

namespace eaves {

/// The base of every error that eaves throws, apart from std::bad_alloc.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An element type, or a mix of them, that the operation does not take. Nothing was written.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// A bad shape, device, overlap, index or option. Nothing was written.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// The GPU is missing, is not covered by this build, or refused the work.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace eaves
