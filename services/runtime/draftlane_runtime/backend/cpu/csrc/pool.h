/* A thread pool for loops whose items are independent, so that who runs an item never changes a bit. */
#pragma once

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int item, int thread);

/* `threads` counts the caller. Returns NULL if they cannot be started. */
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
int pool_threads(const Pool *pool);

/* Runs task(job, item, thread) for every item below `items`. One caller at a time; the caller is thread 0. */
void pool_for(Pool *pool, int items, Task task, const void *job);
