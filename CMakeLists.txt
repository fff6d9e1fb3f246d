cmake_minimum_required(VERSION 3.20)
project(nr_positioning)

# colcon does not look inside a package, so the messages are built from here. They come before any find_package, and
# are always copied: ament keeps one list of links for a whole build, and both packages would claim it.
set(AMENT_CMAKE_SYMLINK_INSTALL OFF)
add_subdirectory(nr_positioning_msgs)
unset(AMENT_CMAKE_SYMLINK_INSTALL)
# On Lyrical, each ament_package() installs every Python package in this global list. Do not install the messages twice.
set_property(GLOBAL PROPERTY AMENT_CMAKE_PYTHON_PKGS "")
# CMake refuses to export NumPy's include directory from a .venv inside the checkout. No dependent package needs it.
set_target_properties(nr_positioning_msgs__rosidl_generator_py PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)

ament_python_install_package(${PROJECT_NAME})
# Where the links in nr_positioning/recordings/msg lead.
install(DIRECTORY nr_positioning_msgs/msg DESTINATION ${PYTHON_INSTALL_DIR}/nr_positioning_msgs)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

# An executable names the Python that built it, so it finds a virtual environment's packages from any shell.
function(install_executable name module destination)
  configure_file(resource/executable.in executables/${name} @ONLY
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/executables/${name} DESTINATION ${destination})
endfunction()

install_executable(nr-positioning nr_positioning.cli.main bin)
foreach(node base_pose positioning recorder simulator)
  install_executable(${node} nr_positioning.ros.${node}.node lib/${PROJECT_NAME})
endforeach()
foreach(node aerial_bridge bag_poses describe_bag describe_site oai_bridge ocudu_bridge reference_view replay_start site_frames tracker)
  install_executable(${node} nr_positioning.ros.${node} lib/${PROJECT_NAME})
endforeach()

# The systemd unit runs as the user who built it, in this workspace. Without --merge-install, each package has its own prefix.
execute_process(COMMAND id -un OUTPUT_VARIABLE builder OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REGEX REPLACE "/${PROJECT_NAME}$" "" workspace_install "${CMAKE_INSTALL_PREFIX}")
configure_file(resource/nr-positioning@.service.in nr-positioning@.service @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/nr-positioning@.service DESTINATION share/${PROJECT_NAME}/systemd)

ament_package()

# Numba compiles the kernels now, and not when a robot first needs them. If this fails, a node does it as it starts.
# This must follow ament_package(), which installs the Python package on Lyrical.
foreach(package estimation localization.filter)
  install(CODE "execute_process(COMMAND \"${Python3_EXECUTABLE}\" -m nr_positioning.${package}.warm_up
    WORKING_DIRECTORY \"\$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/${PYTHON_INSTALL_DIR}\")")
endforeach()
