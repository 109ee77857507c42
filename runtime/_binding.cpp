// Binds templates/host/gemmsmith.h to Python. It includes neither torch nor CUDA, opens the library by path, and keeps
// to Python's stable ABI, so one build serves every torch and every Python.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>

#include <algorithm>
#include <concepts>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "host/gemmsmith.h"

namespace {

// Python's objects

// Thrown once Python's error indicator is set.
struct PythonError {};

template <class... Args>
[[noreturn]] void fail(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  throw PythonError();
}

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

Reference own(PyObject* object) {
  if (!object) throw PythonError();
  return Reference(object);
}

// Makes a function that throws fit to be called by Python.
template <auto Function, class... Args>
PyObject* guarded(Args... args) {
  try {
    return Function(args...);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// A Python object that owns a T.
template <class T>
struct Box {
  PyObject base;
  T* value;

  static inline PyTypeObject* type;

  static PyObject* make(T value) {
    auto owned = std::make_unique<T>(std::move(value));
    Reference object = own(PyType_GenericAlloc(type, 0));
    reinterpret_cast<Box*>(object.get())->value = owned.release();
    return object.release();
  }

  static void destroy(PyObject* object) {
    delete reinterpret_cast<Box*>(object)->value;
    PyObject_Free(object);
    Py_DECREF(reinterpret_cast<PyObject*>(type));
  }

  static const T& open(PyObject* object) {
    if (Py_TYPE(object) != type) fail(PyExc_TypeError, "expected a %R, got %R", type, object);
    return *reinterpret_cast<Box*>(object)->value;
  }
};

// Reading arguments

template <class T>
void read(PyObject* object, T& to) {
  to = Box<T>::open(object);
}

template <std::integral T>
void read(PyObject* object, T& to) {
  const unsigned long long value = PyLong_AsUnsignedLongLong(own(PyNumber_Index(object)).get());
  constexpr unsigned long long kMost = std::numeric_limits<T>::max();
  if (PyErr_Occurred() || value > kMost) {
    PyErr_Clear();
    fail(PyExc_ValueError, "expected an integer from 0 to %llu, got %R", kMost, object);
  }
  to = value;
}

// The bytes of a buffer, or of a string as the file system would spell it.
void read(PyObject* object, std::string& to) {
  const Reference bytes = own(PyUnicode_Check(object) ? PyUnicode_EncodeFSDefault(object) : PyBytes_FromObject(object));
  to.assign(PyBytes_AsString(bytes.get()), PyBytes_Size(bytes.get()));
}

template <class T>
void read(PyObject* object, std::vector<T>& to) {
  const Reference items = own(PySequence_Tuple(object));
  to.resize(PyTuple_Size(items.get()));
  for (size_t i = 0; i < to.size(); ++i) read(PyTuple_GetItem(items.get(), i), to[i]);
}

template <class T>
struct Parameter {
  const char* name;
  T& value;
};

template <class T>
Parameter<T> named(const char* name, T& value) {
  return {name, value};
}

// Reads a call's arguments, which may come by position or by name.
template <class... T>
void parse(PyObject* args, PyObject* keywords, Parameter<T>... parameters) {
  const char* names[] = {parameters.name..., nullptr};
  PyObject* objects[sizeof...(T)];
  const std::string format(sizeof...(T), 'O');
  [&]<size_t... I>(std::index_sequence<I...>) {
    if (!PyArg_ParseTupleAndKeywords(args, keywords, format.c_str(), const_cast<char**>(names), &objects[I]...)) {
      throw PythonError();
    }
    (read(objects[I], parameters.value), ...);
  }(std::index_sequence_for<T...>());
}

// The classes

// The library's entry points. It is never closed, so a copy of these stays valid for as long as any program does.
class Library {
  void* handle_;

  template <class Function>
  static Function* find(void* handle, const char* name) {
    void* symbol = dlsym(handle, name);
    if (!symbol) fail(PyExc_RuntimeError, "not a gemmsmith kernel library: %s", dlerror());
    return reinterpret_cast<Function*>(symbol);
  }

#define FIND(handle, function) find<decltype(function)>(handle, #function)
#define ENTRY_POINT(name) decltype(&gemmsmith_##name) name = FIND(handle_, gemmsmith_##name)

  static void* open(const char* path) {
    void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) fail(PyExc_RuntimeError, "cannot load the kernel library: %s", dlerror());
    if (FIND(handle, gemmsmith_abi_version)() != GEMMSMITH_ABI_VERSION) {
      fail(PyExc_RuntimeError, "%s was built by another version of gemmsmith; build it again", path);
    }
    return handle;
  }

 public:
  explicit Library(const std::string& path) : handle_(open(path.c_str())) {}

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
    PyThreadState* const thread = PyEval_SaveThread();
    const GemmsmithStatus status = function(args...);
    PyEval_RestoreThread(thread);
    if (status == GEMMSMITH_OK) return;
    fail(status == GEMMSMITH_BAD_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError, "%s", last_error());
  }
};

struct Launch {
  int kernel;
  std::vector<uint32_t> grid;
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

PyObject* new_tensor_map(PyObject*, PyObject* args, PyObject* keywords) {
  GemmsmithTensorMap map{};
  std::vector<uint64_t> dims, strides;
  std::vector<uint32_t> box;
  parse(args, keywords, named("field_offset", map.field_offset), named("address", map.address),
        named("element_bytes", map.element_bytes), named("dims", dims), named("strides", strides), named("box", box),
        named("swizzle", map.swizzle_bytes), named("l2_promotion", map.l2_promotion_bytes));
  if (dims.size() > GEMMSMITH_MAX_RANK || strides.size() + 1 != dims.size() || box.size() != dims.size()) {
    fail(PyExc_ValueError,
         "a tensor map needs 1 to 5 dims, as many box sizes and one stride fewer, got %zu dims, %zu box sizes and %zu "
         "strides",
         dims.size(), box.size(), strides.size());
  }
  map.rank = dims.size();
  std::ranges::copy(dims, map.dims);
  std::ranges::copy(strides, map.strides);
  std::ranges::copy(box, map.box);
  return Box<GemmsmithTensorMap>::make(map);
}

PyObject* new_launch(PyObject*, PyObject* args, PyObject* keywords) {
  Launch launch;
  parse(args, keywords, named("kernel", launch.kernel), named("grid", launch.grid), named("threads", launch.threads),
        named("cluster", launch.cluster), named("shared_bytes", launch.shared_bytes),
        named("dependent", launch.dependent), named("params", launch.params),
        named("pointer_offsets", launch.pointer_offsets), named("maps", launch.maps));
  if (launch.grid.size() != 3) fail(PyExc_ValueError, "a grid has 3 sizes, got %zu", launch.grid.size());
  return Box<Launch>::make(std::move(launch));
}

PyObject* new_library(PyObject*, PyObject* args, PyObject* keywords) {
  std::string path;
  parse(args, keywords, named("path", path));
  return Box<Library>::make(Library(path));
}

PyObject* manifest(PyObject* self, PyObject*) { return PyUnicode_FromString(Box<Library>::open(self).manifest()); }

PyObject* load_kernel(PyObject* self, PyObject* args, PyObject* keywords) {
  std::string name, arch;
  int device, kernel;
  uint32_t shared_bytes;
  parse(args, keywords, named("name", name), named("arch", arch), named("device", device),
        named("shared_bytes", shared_bytes));
  const Library& library = Box<Library>::open(self);
  library.call(library.load_kernel, name.c_str(), arch.c_str(), device, shared_bytes, &kernel);
  return PyLong_FromLong(kernel);
}

PyObject* resident_clusters(PyObject* self, PyObject* args, PyObject* keywords) {
  int kernel, device, count;
  uint32_t threads, shared_bytes, cluster;
  parse(args, keywords, named("kernel", kernel), named("device", device), named("threads", threads),
        named("shared_bytes", shared_bytes), named("cluster", cluster));
  const Library& library = Box<Library>::open(self);
  library.call(library.resident_clusters, kernel, device, threads, shared_bytes, cluster, &count);
  return PyLong_FromLong(count);
}

PyObject* make_program(PyObject* self, PyObject* args, PyObject* keywords) {
  int device;
  std::vector<Launch> launches;
  parse(args, keywords, named("device", device), named("launches", launches));
  std::vector<GemmsmithLaunch> views;
  for (const Launch& launch : launches) views.push_back(launch.view());
  const Library& library = Box<Library>::open(self);
  GemmsmithProgram* program;
  library.call(library.create_program, device, views.data(), views.size(), &program);
  return Box<Program>::make({library, {program, library.destroy_program}});
}

// Every eager operator passes here, so it allocates nothing.
PyObject* run_program(PyObject* self, PyObject* args, PyObject* keywords) {
  uint64_t values[1 + GEMMSMITH_MAX_POINTERS];
  const size_t count = PyTuple_Size(args);
  if (count < 1 || count > std::size(values) || (keywords && PyDict_Size(keywords))) {
    fail(PyExc_TypeError, "a program takes a stream and up to %d pointers, by position", GEMMSMITH_MAX_POINTERS);
  }
  for (size_t i = 0; i < count; ++i) {
    values[i] = PyLong_AsUnsignedLong(PyTuple_GetItem(args, i));
    if (values[i] == UINT64_MAX && PyErr_Occurred()) throw PythonError();
  }
  const Program& program = Box<Program>::open(self);
  program.library.call(program.library.run_program, program.handle.get(), values[0], values + 1, count - 1);
  return Py_NewRef(Py_None);  // newer headers' Py_RETURN_NONE counts no reference, which Python 3.11 needs
}

// The module

template <auto Function>
void* slot() {
  return reinterpret_cast<void*>(guarded<Function, PyObject*, PyObject*, PyObject*>);
}

template <auto Function>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(slot<Function>()), METH_VARARGS | METH_KEYWORDS, nullptr};
}

template <class T>
void add_class(PyObject* module, const char* name, std::vector<PyType_Slot> slots, unsigned flags = 0) {
  slots.insert(slots.end(), {{Py_tp_dealloc, reinterpret_cast<void*>(Box<T>::destroy)}, {}});
  PyType_Spec spec{name, sizeof(Box<T>), 0, flags, slots.data()};
  Box<T>::type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release());
  if (PyModule_AddType(module, Box<T>::type)) throw PythonError();
}

PyObject* make_module() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_binding", nullptr, -1, {}, {}, {}, {}, {}};
  static PyMethodDef methods[] = {{"manifest", guarded<manifest, PyObject*, PyObject*>, METH_NOARGS, nullptr},
                                  method<load_kernel>("kernel"),
                                  method<resident_clusters>("resident_clusters"),
                                  method<make_program>("program"),
                                  {}};
  Reference module = own(PyModule_Create(&definition));
  add_class<GemmsmithTensorMap>(module.get(), "gemmsmith._binding.TensorMap", {{Py_tp_new, slot<new_tensor_map>()}});
  add_class<Launch>(module.get(), "gemmsmith._binding.Launch", {{Py_tp_new, slot<new_launch>()}});
  add_class<Library>(module.get(), "gemmsmith._binding.Library",
                     {{Py_tp_new, slot<new_library>()}, {Py_tp_methods, methods}});
  add_class<Program>(module.get(), "gemmsmith._binding.Program", {{Py_tp_call, slot<run_program>()}},
                     Py_TPFLAGS_DISALLOW_INSTANTIATION);
  return module.release();
}

}  // namespace

PyMODINIT_FUNC PyInit__binding() { return guarded<make_module>(); }
