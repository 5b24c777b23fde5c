cmake_minimum_required(VERSION 3.24)
project(d2agri LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 17)
find_package(Python 3 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB cpu_sources CONFIGURE_DEPENDS */*.cpp)
pybind11_add_module(_C NO_EXTRAS module.cpp ${cpu_sources})
target_include_directories(_C PRIVATE .)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd -fno-math-errno -fno-trapping-math -Wno-psabi>)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
endif()

# Overlaps are compared with thresholds exactly, so all devices must round identically: disable FMA contraction.
set_source_files_properties(nms/nms_cpu.cpp soft_nms/soft_nms_cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(nms/nms_cuda.cu soft_nms/soft_nms_cuda.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
# Skip the recovery of infinities in complex multiplication, which costs a library call per product.
set_source_files_properties(contours/fit_cpu.cpp contours/measure_cpu.cpp contours/refine_cpu.cpp PROPERTIES
                            COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fcx-limited-range>)

# The environment's nvcc from PyPI takes precedence over a system toolkit.
file(GLOB pypi_toolkits "${Python_SITELIB}/nvidia/cu[0-9]*")
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${pypi_toolkits} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS */*.cu)
  target_sources(_C PRIVATE ${cuda_sources})
  target_compile_definitions(_C PRIVATE WITH_CUDA)
endif()

install(TARGETS _C DESTINATION d2agri)
