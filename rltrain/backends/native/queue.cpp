// A queue of jobs, which the caller runs or hands to a second thread. It follows runtime.cpp.

struct Draw {
    void (*fill)(void*, Int, void*);
    void* generator;
    Int count;
    void* out;
};

EXPORT bool draw(const Draw* p) {
    p->fill(p->generator, p->count, p->out);
    return false;
}

struct Input {
    char* data;
    Int bytes;
};

struct Job {
    const Call *calls, *calls_end;
    const Input *inputs, *inputs_end;
};

enum : Int { IDLE, POSTED, RUNNING, AWAITED, CLOSED };

struct Queue {
    // Each entry is a job's address, followed by a copy of its inputs.
    char *start, *end;
    const Call* failed;
    Int state, is_asleep, spins, mode;
    // Python's locks serve as semaphores. They need no GIL, and exist on every system.
    void *has_work, *is_done;
    int (*acquire)(void*, int);
    void (*release)(void*);
};

INLINE Int exchange(Int& place, Int value) { return __atomic_exchange_n(&place, value, __ATOMIC_SEQ_CST); }
INLINE Int current(const Int& place) { return __atomic_load_n(&place, __ATOMIC_SEQ_CST); }

EXPORT void add_job(Queue* queue, const Job* job) {
    __builtin_memcpy(queue->end, &job, sizeof job);
    queue->end += sizeof job;
    for (const Input* input = job->inputs; input < job->inputs_end; queue->end += input++->bytes)
        __builtin_memcpy(queue->end, input->data, input->bytes);
}

// Empties the queue. Returns the call that failed, after which no other was made.
static const Call* run_jobs(Queue* queue) {
    const char *next = queue->start, *end = queue->end;
    for (queue->end = queue->start; next < end;) {
        const Job* job;
        __builtin_memcpy(&job, next, sizeof job);
        next += sizeof job;
        for (const Input* input = job->inputs; input < job->inputs_end; next += input++->bytes)
            __builtin_memcpy(input->data, next, input->bytes);
        for (const Call* call = job->calls; call < job->calls_end; call++)
            if (call->function(call->arguments)) return call;
    }
    return nullptr;
}

EXPORT const Call* add_and_run(Queue* queue, const Job* job) {
    add_job(queue, job);
    return run_jobs(queue);
}

static void announce(Queue* queue, Int state) {
    exchange(queue->state, state);
    if (exchange(queue->is_asleep, 0)) queue->release(queue->has_work);
}

// Either thread waits for the other by spinning so many times, and then sleeps.
EXPORT void post_jobs(Queue* queue, int spins) {
    queue->mode = float_mode();
    exchange(queue->spins, spins);
    announce(queue, POSTED);
}

// As `run_jobs`, for those that were posted. The caller runs them itself if the second thread has not begun.
EXPORT const Call* finish_jobs(Queue* queue) {
    if (replace(queue->state, POSTED, IDLE)) {
        const Int own_mode = float_mode();
        set_float_mode(queue->mode);
        queue->failed = run_jobs(queue);
        set_float_mode(own_mode);
    }
    for (Int spins = current(queue->spins); spins && current(queue->state) == RUNNING; spins--) relax();
    if (replace(queue->state, RUNNING, AWAITED)) queue->acquire(queue->is_done, 1);
    return queue->failed;
}

EXPORT void close_queue(Queue* queue) {
    finish_jobs(queue);
    announce(queue, CLOSED);
}

// The second thread's whole life.
EXPORT void serve_queue(Queue* queue) {
    while (current(queue->state) != CLOSED) {
        if (replace(queue->state, POSTED, RUNNING)) {
            set_float_mode(queue->mode);
            queue->failed = run_jobs(queue);
            if (exchange(queue->state, IDLE) == AWAITED) queue->release(queue->is_done);
        }
        for (Int spins = current(queue->spins); spins && current(queue->state) == IDLE; spins--) relax();
        exchange(queue->is_asleep, 1);
        // If the other thread has cleared the flag, it releases the lock too, which must then be taken.
        if (current(queue->state) == IDLE || !exchange(queue->is_asleep, 0)) queue->acquire(queue->has_work, 1);
    }
}
