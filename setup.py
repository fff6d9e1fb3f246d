"""For pip: the library and the command line, without ROS. colcon builds through CMakeLists.txt."""

from xml.etree import ElementTree

from setuptools import setup

manifest = ElementTree.parse("package.xml")
setup(version=manifest.findtext("version"), description=manifest.findtext("description"))
