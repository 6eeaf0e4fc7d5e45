// The Python extension. It uses only Python's stable ABI and reads tensors through their public methods, so one build
// serves every version of Python and torch.
#include <Python.h>
#include <dlfcn.h>

#include "runtime.h"

namespace {

using mamba2::CallList;
using mamba2::Dtype;
using mamba2::Tensor;

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

struct PythonError {};  // the interpreter holds the exception

Owned checked(PyObject* object) {
  if (!object) throw PythonError();
  return Owned(object);
}

PyObject *data_ptr_name, *dtype_name, *is_cpu_name, *shape_name, *stride_name;
PyObject* torch_dtypes[5];  // in the order of Dtype, from kFloat32 on

Tensor view_of(PyObject* object) {
  Tensor view;
  if (object == Py_None) return view;
  if (PyLong_Check(object) || PyFloat_CheckExact(object)) {
    view.dtype = Dtype::kNumber;
    view.number = PyFloat_AsDouble(object);
    return view;
  }
  const Owned dtype = checked(PyObject_GetAttr(object, dtype_name)),
              shape = checked(PyObject_GetAttr(object, shape_name));
  const Owned strides = checked(PyObject_CallMethodObjArgs(object, stride_name, nullptr));
  const auto known = std::find(torch_dtypes, std::end(torch_dtypes), dtype.get());
  view.rank = PyTuple_Size(shape.get());
  if (known == std::end(torch_dtypes) || view.rank < 1 || view.rank > 4 ||
      checked(PyObject_GetAttr(object, is_cpu_name)).get() != Py_True) {
    throw std::invalid_argument(
        "the native kernels take fp32, bf16, fp16, int32 and uint8 CPU tensors of one to four axes");
  }
  view.dtype = static_cast<Dtype>(known - torch_dtypes + 1);
  view.data = PyLong_AsVoidPtr(checked(PyObject_CallMethodObjArgs(object, data_ptr_name, nullptr)).get());
  for (mamba2::Index axis = 0; axis < view.rank; ++axis) {
    view.size[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape.get(), axis));
    view.stride[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides.get(), axis));
  }
  if (PyErr_Occurred()) throw PythonError();
  return view;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() noexcept(false) {
    PyEval_RestoreThread(state_);
  }  // at exit, this call ends a daemon thread by unwinding

 private:
  PyThreadState* state_;
};

// The views of a tuple's items, after those in `views`.
void add_views(PyObject* tuple, std::vector<Tensor>& views) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  views.reserve(views.size() + count);
  for (Py_ssize_t i = 0; i < count; ++i) views.push_back(view_of(PyTuple_GetItem(tuple, i)));
}

// None, or the Python exception for what body() throws.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    body();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* run(PyObject*, PyObject* args) {
  const char *instruction_set, *kernel;
  int threads;
  PyObject *inputs, *outputs;
  if (!PyArg_ParseTuple(args, "ssiO!O!", &instruction_set, &kernel, &threads, &PyTuple_Type, &inputs, &PyTuple_Type,
                        &outputs)) {
    return nullptr;
  }
  return guarded([&] {
    std::vector<Tensor> views;
    add_views(inputs, views);
    add_views(outputs, views);
    for (size_t i = PyTuple_Size(inputs); i < views.size(); ++i) {
      mamba2::prefer_huge_pages(views[i].data, views[i].size[0] * views[i].stride[0] * views[i].element_bytes());
    }
    const WithoutGil unlocked;
    mamba2::run_kernel(instruction_set, kernel, threads, views);
  });
}

constexpr char kCallList[] = "mamba2_npu.CallList";

CallList& call_list(PyObject* capsule) {
  void* calls = PyCapsule_GetPointer(capsule, kCallList);
  if (!calls) throw PythonError();
  return *static_cast<CallList*>(calls);
}

PyObject* new_calls(PyObject*, PyObject*) {
  CallList* calls = new (std::nothrow) CallList;
  if (!calls) return PyErr_NoMemory();
  return PyCapsule_New(calls, kCallList, [](PyObject* capsule) { delete &call_list(capsule); });
}

PyObject* add_call(PyObject*, PyObject* args) {
  const char *instruction_set, *kernel;
  PyObject *calls, *arguments;
  if (!PyArg_ParseTuple(args, "OssO!", &calls, &instruction_set, &kernel, &PyTuple_Type, &arguments)) return nullptr;
  return guarded([&] {
    std::vector<Tensor> views;
    add_views(arguments, views);
    call_list(calls).add(mamba2::find_kernel(instruction_set, kernel), views);
  });
}

PyObject* replay(PyObject*, PyObject* args) {
  int threads;
  PyObject* calls;
  if (!PyArg_ParseTuple(args, "Oi", &calls, &threads)) return nullptr;
  return guarded([&] {
    const CallList& list = call_list(calls);
    const WithoutGil unlocked;
    list.replay(std::max(threads, 1));
  });
}

PyObject* prefer_huge_pages(PyObject*, PyObject* args) {
  unsigned long long address, bytes;
  if (!PyArg_ParseTuple(args, "KK", &address, &bytes)) return nullptr;
  mamba2::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  Py_RETURN_NONE;
}

// The runtime is found as the loader finds it for that library: first among those that the whole process shares, such
// as a preloaded one, and then among the library's own. Its file's name differs from one wheel of torch to the next.
PyObject* use_openmp_of(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  void* parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  if (!parallel && library) parallel = dlsym(library, "GOMP_parallel");
  Dl_info file;
  void* const runtime = parallel && dladdr(parallel, &file) ? dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!runtime) Py_RETURN_NONE;
  using mamba2::openmp;
  openmp.parallel = reinterpret_cast<decltype(openmp.parallel)>(parallel);
  openmp.cores = reinterpret_cast<decltype(openmp.cores)>(dlsym(runtime, "omp_get_num_procs"));
  openmp.pause = reinterpret_cast<decltype(openmp.pause)>(dlsym(runtime, "omp_pause_resource_all"));
  return PyUnicode_DecodeFSDefault(file.dli_fname);
}

PyObject* release_threads(PyObject*, PyObject*) {
  constexpr int kSoftPause = 1;
  if (mamba2::openmp.pause) {
    const WithoutGil unlocked;
    mamba2::openmp.pause(kSoftPause);
  }
  Py_RETURN_NONE;
}

void add_constants(PyObject* module) {
  const Owned names = checked(PyList_New(0));
  for (const mamba2::InstructionSet& set : mamba2::instruction_sets()) {
    if (PyList_Append(names.get(), checked(PyUnicode_FromString(set.name)).get())) throw PythonError();
  }
  if (PyModule_AddObjectRef(module, "INSTRUCTION_SETS", names.get()) ||
      PyModule_AddObjectRef(module, "IS_INTEL", mamba2::is_intel() ? Py_True : Py_False)) {
    throw PythonError();
  }
}

PyMethodDef methods[] = {
    {"run", run, METH_VARARGS,
     "run(instruction_set, kernel, threads, inputs, outputs), with CPU tensors that fit the kernel."},
    {"new_calls", new_calls, METH_NOARGS, "new_calls() -> an empty list of kernel calls"},
    {"add_call", add_call, METH_VARARGS,
     "add_call(calls, instruction_set, kernel, arguments). The caller keeps the tensors' memory alive."},
    {"replay", replay, METH_VARARGS, "replay(calls, threads)"},
    {"use_openmp_of", use_openmp_of, METH_VARARGS,
     "use_openmp_of(path of a loaded library, as bytes) -> the path of its OpenMP runtime, or None"},
    {"release_threads", release_threads, METH_NOARGS, "release_threads() ends the caller's idle OpenMP team."},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, "prefer_huge_pages(address, bytes)"},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", "Mamba2's CPU kernels.", -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  try {
    const Owned torch = checked(PyImport_ImportModule("torch"));
    PyObject** dtype = torch_dtypes;
    for (const char* name : {"float32", "bfloat16", "float16", "int32", "uint8"}) {
      *dtype++ = checked(PyObject_GetAttrString(torch.get(), name)).release();
    }
    data_ptr_name = checked(PyUnicode_InternFromString("data_ptr")).release();
    dtype_name = checked(PyUnicode_InternFromString("dtype")).release();
    is_cpu_name = checked(PyUnicode_InternFromString("is_cpu")).release();
    shape_name = checked(PyUnicode_InternFromString("shape")).release();
    stride_name = checked(PyUnicode_InternFromString("stride")).release();
    Owned module = checked(PyModule_Create(&definition));
    add_constants(module.get());
    return module.release();
  } catch (const PythonError&) {
    return nullptr;
  }
}
