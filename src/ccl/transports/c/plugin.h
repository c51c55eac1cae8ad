/* A plugin's Python object as a stream of bytes. */
#ifndef CCL_PLUGIN_H
#define CCL_PLUGIN_H

#include <Python.h>

typedef struct {
    PyObject *object;
    PyObject *error; /* The first exception that it raised, which broke the link. */
} PluginStream;

#endif
