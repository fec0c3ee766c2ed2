// One threaded region around many short parallel loops. host.cpp defines it.
#pragma once

namespace tw {

// Calls body(context) on this thread, while the others stay awake for the tasks of its `run_tasks`. Those loops then
// wait only for their tasks, and not for a thread that has none.
void run_with_team(void (*body)(void*), void* context);

template <class Body> void with_team(Body body) {
  run_with_team([](void* context) { (*static_cast<Body*>(context))(); }, &body);
}

}  // namespace tw
