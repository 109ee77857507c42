// Binds templates/host/gemmsmith.h to Python. It includes neither torch nor CUDA, and opens the library by path.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/gemmsmith.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

// The library's entry points. It is never closed, so a copy of these stays valid for as long as any program does.
class Library {
  void* handle_;

  template <class Function>
  static Function* find(void* handle, const char* name) {
    void* symbol = dlsym(handle, name);
    if (!symbol) throw std::runtime_error(std::string("not a gemmsmith kernel library: ") + dlerror());
    return reinterpret_cast<Function*>(symbol);
  }

#define FIND(handle, function) find<decltype(function)>(handle, #function)
#define ENTRY_POINT(name) decltype(&gemmsmith_##name) name = FIND(handle_, gemmsmith_##name)

  static void* open(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) throw std::runtime_error(std::string("cannot load the kernel library: ") + dlerror());
    if (FIND(handle, gemmsmith_abi_version)() != GEMMSMITH_ABI_VERSION) {
      throw std::runtime_error(path + " was built by another version of gemmsmith; build it again");
    }
    return handle;
  }

 public:
  explicit Library(const std::string& path) : handle_(open(path)) {}

  ENTRY_POINT(manifest);
  ENTRY_POINT(last_error);
  ENTRY_POINT(load_kernel);
  ENTRY_POINT(resident_clusters);
  ENTRY_POINT(create_program);
  ENTRY_POINT(destroy_program);
  ENTRY_POINT(run_program);

  // Releases the GIL, since the driver blocks while it loads a kernel or when its launch queue is full.
  template <class Function, class... Args>
  void call(Function function, Args... args) const {
    const py::gil_scoped_release released;
    const GemmsmithStatus status = function(args...);
    if (status == GEMMSMITH_BAD_ARGUMENT) throw py::value_error(last_error());
    if (status != GEMMSMITH_OK) throw std::runtime_error(last_error());
  }
};

struct Launch {
  int kernel;
  std::array<uint32_t, 3> grid;
  uint32_t threads, cluster, shared_bytes;
  bool dependent;
  std::string params;
  std::vector<uint32_t> pointer_offsets;
  std::vector<GemmsmithTensorMap> maps;

  GemmsmithLaunch view() const {
    return {.kernel = kernel,
            .grid = {grid[0], grid[1], grid[2]},
            .threads = threads,
            .cluster = cluster,
            .shared_bytes = shared_bytes,
            .dependent = dependent,
            .params = params.data(),
            .param_bytes = params.size(),
            .pointer_offsets = pointer_offsets.data(),
            .pointer_count = pointer_offsets.size(),
            .maps = maps.data(),
            .map_count = maps.size()};
  }
};

struct Program {
  Library library;
  std::shared_ptr<const GemmsmithProgram> handle;
};

GemmsmithTensorMap make_tensor_map(uint32_t field_offset, uint64_t address, uint32_t element_bytes,
                                   const std::vector<uint64_t>& dims, const std::vector<uint64_t>& strides,
                                   const std::vector<uint32_t>& box, uint32_t swizzle, uint32_t l2_promotion) {
  if (dims.size() > GEMMSMITH_MAX_RANK || strides.size() + 1 != dims.size() || box.size() != dims.size()) {
    throw py::value_error("a tensor map needs 1 to 5 dims, as many box sizes and one stride fewer, got " +
                          std::to_string(dims.size()) + " dims, " + std::to_string(box.size()) + " box sizes and " +
                          std::to_string(strides.size()) + " strides");
  }
  GemmsmithTensorMap map{field_offset, address, element_bytes, uint32_t(dims.size()), {},
                         {},           {},      swizzle,       l2_promotion};
  std::ranges::copy(dims, map.dims);
  std::ranges::copy(strides, map.strides);
  std::ranges::copy(box, map.box);
  return map;
}

int load_kernel(const Library& library, const std::string& name, const std::string& arch, int device,
                uint32_t shared_bytes) {
  int kernel;
  library.call(library.load_kernel, name.c_str(), arch.c_str(), device, shared_bytes, &kernel);
  return kernel;
}

int resident_clusters(const Library& library, int kernel, int device, uint32_t threads, uint32_t shared_bytes,
                      uint32_t cluster) {
  int count;
  library.call(library.resident_clusters, kernel, device, threads, shared_bytes, cluster, &count);
  return count;
}

Program make_program(const Library& library, int device, const std::vector<Launch>& launches) {
  std::vector<GemmsmithLaunch> views;
  for (const Launch& launch : launches) views.push_back(launch.view());
  GemmsmithProgram* program;
  library.call(library.create_program, device, views.data(), views.size(), &program);
  return {library, {program, library.destroy_program}};
}

// Program's call slot. Every eager operator passes here, so it skips pybind11's dispatcher.
PyObject* run_program(PyObject* self, PyObject* args, PyObject* keywords) {
  try {
    uint64_t values[1 + GEMMSMITH_MAX_POINTERS];
    const size_t count = PyTuple_GET_SIZE(args);
    if (count < 1 || count > std::size(values) || (keywords && PyDict_Size(keywords))) {
      throw py::type_error("a program takes a stream and up to " + std::to_string(GEMMSMITH_MAX_POINTERS) +
                           " pointers, by position");
    }
    for (size_t i = 0; i < count; ++i) {
      values[i] = PyLong_AsUnsignedLong(PyTuple_GET_ITEM(args, i));
      if (values[i] == UINT64_MAX && PyErr_Occurred()) return nullptr;
    }
    const Program& program = py::handle(self).cast<const Program&>();
    program.library.call(program.library.run_program, program.handle.get(), values[0], values + 1, count - 1);
    Py_RETURN_NONE;
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace

PYBIND11_MODULE(_binding, module) {
  py::class_<GemmsmithTensorMap>(module, "TensorMap", py::module_local())
      .def(py::init(&make_tensor_map), "field_offset"_a, "address"_a, "element_bytes"_a, "dims"_a, "strides"_a, "box"_a,
           "swizzle"_a, "l2_promotion"_a);

  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<int, std::array<uint32_t, 3>, uint32_t, uint32_t, uint32_t, bool, std::string,
                    std::vector<uint32_t>, std::vector<GemmsmithTensorMap>>(),
           "kernel"_a, "grid"_a, "threads"_a, "cluster"_a, "shared_bytes"_a, "dependent"_a, "params"_a,
           "pointer_offsets"_a, "maps"_a);

  py::class_<Program>(module, "Program", py::module_local(),
                      py::custom_type_setup([](PyHeapTypeObject* type) { type->ht_type.tp_call = run_program; }));

  py::class_<Library>(module, "Library", py::module_local())
      .def(py::init<const std::string&>(), "path"_a)
      .def("manifest", [](const Library& library) { return library.manifest(); })
      .def("kernel", &load_kernel, "name"_a, "arch"_a, "device"_a, "shared_bytes"_a)
      .def("resident_clusters", &resident_clusters, "kernel"_a, "device"_a, "threads"_a, "shared_bytes"_a, "cluster"_a)
      .def("program", &make_program, "device"_a, "launches"_a);
}
