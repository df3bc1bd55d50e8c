; gemmc's thread pool.
;
; Each worker has a mailbox. A caller posts task i to mailbox i, runs task 0, then takes back any task
; that its worker has not started. So a worker that is asleep, descheduled, or busy with another
; caller's layer costs parallelism but never blocks the call, and there is no lock on the way.
;
;   A mailbox's use:   0 vacant (no thread yet) or 1 free -> 2 reserved -> 1 free
;   Its task's state:  1 posted -> 2 running -> 3 done, or 1 posted -> 0 taken back
;
; Each step that moves a cache line between cores takes about 0.1 us, and an atomic one waits for the one before. So the
; use has a line to itself, which stays with the caller, and the caller only stores to the tasks' lines and loads from
; them, all at once. All zeros is a pool with no threads, which is how the child of a fork resets it.

; 128 bytes with the state, whether the caller sleeps, the task, its closure and its index; then the use, whether the
; worker sleeps, and room for a pthread mutex and a condition variable
%mailbox = type { i32, i32, ptr, ptr, i64, [96 x i8], i32, i32, [64 x i8], [56 x i8] }

@gemmc_mailboxes = global [1024 x %mailbox] zeroinitializer, align 128

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

; Spins for a few hundred microseconds, then sleeps. It may return early; callers check again.
define internal void @await(ptr %box, i32 %wanted, ptr %sleepers) {
entry:
  br label %check
check:
  %spins = phi i32 [ 0, %entry ], [ %next, %pause ], [ %next, %yield ]
  %state = load atomic i32, ptr %box acquire, align 4
  %arrived = icmp eq i32 %state, %wanted
  br i1 %arrived, label %return, label %pause
pause:
  call void @relax()
  %next = add i32 %spins, 1
  %phase = and i32 %next, 255
  %keeps_core = icmp ne i32 %phase, 0
  br i1 %keeps_core, label %check, label %yield
yield:                                    ; the thread that we wait for may need this very core
  call i32 @sched_yield()
  %patient = icmp ult i32 %next, 8192
  br i1 %patient, label %check, label %doze
doze:
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 8
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 9
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  %last_look = load atomic i32, ptr %box seq_cst, align 4
  %just_arrived = icmp eq i32 %last_look, %wanted
  br i1 %just_arrived, label %awake, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %return
return:
  ret void
}

; Follows a change of state and a full fence. Either this sees the sleeper, or the sleeper's last look sees that state.
define internal void @wake(ptr %box, ptr %sleepers) {
  %count = load atomic i32, ptr %sleepers seq_cst, align 4
  %nobody = icmp eq i32 %count, 0
  br i1 %nobody, label %return, label %wake
wake:
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 8
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 9
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %return
return:
  ret void
}

define internal i1 @advance(ptr %word, i32 %from, i32 %to) {
  %outcome = cmpxchg ptr %word, i32 %from, i32 %to acq_rel acquire
  %won = extractvalue { i32, i1 } %outcome, 1
  ret i1 %won
}

; Runs a mailbox's tasks, until one is null.
define internal ptr @worker(ptr %box) {
entry:
  %task_field = getelementptr %mailbox, ptr %box, i64 0, i32 2
  %closure_field = getelementptr %mailbox, ptr %box, i64 0, i32 3
  %index_field = getelementptr %mailbox, ptr %box, i64 0, i32 4
  %caller_sleeps = getelementptr %mailbox, ptr %box, i64 0, i32 1
  %worker_sleeps = getelementptr %mailbox, ptr %box, i64 0, i32 7
  br label %wait
wait:
  call void @await(ptr %box, i32 1, ptr %worker_sleeps)
  %started = call i1 @advance(ptr %box, i32 1, i32 2)
  br i1 %started, label %open, label %wait
open:
  %task = load ptr, ptr %task_field
  %is_dismissed = icmp eq ptr %task, null
  br i1 %is_dismissed, label %return, label %run
return:
  ret ptr null
run:
  %closure = load ptr, ptr %closure_field
  %index = load i64, ptr %index_field
  call void %task(ptr %closure, i64 %index)
  store atomic i32 3, ptr %box seq_cst, align 4
  call void @wake(ptr %box, ptr %caller_sleeps)
  br label %wait
}

define internal void @furnish(ptr %box) {
  %mutex = getelementptr %mailbox, ptr %box, i64 0, i32 8
  %condition = getelementptr %mailbox, ptr %box, i64 0, i32 9
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

; Takes the mailbox for one task, starting its thread if it has none. False if it is another caller's.
define internal i1 @reserve(ptr %box) {
entry:
  %handle = alloca ptr
  %use = getelementptr %mailbox, ptr %box, i64 0, i32 6
  %was_free = call i1 @advance(ptr %use, i32 1, i32 2)
  br i1 %was_free, label %yes, label %not_free
not_free:
  %was_vacant = call i1 @advance(ptr %use, i32 0, i32 2)
  br i1 %was_vacant, label %start, label %no
start:
  call void @furnish(ptr %box)
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %box)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %detach, label %failed
detach:
  %thread = load ptr, ptr %handle
  call i32 @pthread_detach(ptr %thread)
  br label %yes
failed:
  store atomic i32 0, ptr %use release, align 4
  br label %no
yes:
  ret i1 true
no:
  ret i1 false
}

define internal void @post(ptr %box, ptr %task, ptr %closure, i64 %index) {
  %task_field = getelementptr %mailbox, ptr %box, i64 0, i32 2
  %closure_field = getelementptr %mailbox, ptr %box, i64 0, i32 3
  %index_field = getelementptr %mailbox, ptr %box, i64 0, i32 4
  store ptr %task, ptr %task_field
  store ptr %closure, ptr %closure_field
  store i64 %index, ptr %index_field
  store atomic i32 1, ptr %box release, align 4
  ret void
}

define internal void @release(ptr %box) {
  %use = getelementptr %mailbox, ptr %box, i64 0, i32 6
  store atomic i32 1, ptr %use release, align 4
  ret void
}

; Takes a task back, and releases its mailbox. False if its worker has started it.
define internal i1 @take_back(ptr %box) {
entry:
  %state = load atomic i32, ptr %box monotonic, align 4
  %is_posted = icmp eq i32 %state, 1
  br i1 %is_posted, label %try, label %no
try:
  %won = call i1 @advance(ptr %box, i32 1, i32 0)
  br i1 %won, label %yes, label %no
yes:
  call void @release(ptr %box)
  ret i1 true
no:
  ret i1 false
}

; Waits for a task that its worker has started, and releases its mailbox.
define internal void @join(ptr %box) {
entry:
  %caller_sleeps = getelementptr %mailbox, ptr %box, i64 0, i32 1
  br label %wait
wait:
  call void @await(ptr %box, i32 3, ptr %caller_sleeps)
  %state = load atomic i32, ptr %box acquire, align 4
  %is_done = icmp eq i32 %state, 3
  br i1 %is_done, label %return, label %wait
return:
  call void @release(ptr %box)
  ret void
}

; Runs task(closure, i) for each i below count, which is from 1 to the number of mailboxes.
define internal void @share_out(ptr %boxes, ptr %task, ptr %closure, i64 %count) {
entry:
  %delegated = alloca [1024 x i1]
  store i1 false, ptr %delegated
  br label %reserve_loop

reserve_loop:
  %g = phi i64 [ 1, %entry ], [ %next_g, %reserve ]
  %more_to_reserve = icmp ult i64 %g, %count
  br i1 %more_to_reserve, label %reserve, label %post_loop
reserve:
  %box_g = getelementptr %mailbox, ptr %boxes, i64 %g
  %reserved = call i1 @reserve(ptr %box_g)
  %delegated_g = getelementptr i1, ptr %delegated, i64 %g
  store i1 %reserved, ptr %delegated_g
  %next_g = add i64 %g, 1
  br label %reserve_loop

post_loop:
  %h = phi i64 [ 0, %reserve_loop ], [ %next_h, %post_next ]
  %delegated_h = getelementptr i1, ptr %delegated, i64 %h
  %is_ours = load i1, ptr %delegated_h
  br i1 %is_ours, label %post, label %post_next
post:
  %box_h = getelementptr %mailbox, ptr %boxes, i64 %h
  call void @post(ptr %box_h, ptr %task, ptr %closure, i64 %h)
  br label %post_next
post_next:
  %next_h = add i64 %h, 1
  %more_to_post = icmp ult i64 %next_h, %count
  br i1 %more_to_post, label %post_loop, label %posted
posted:
  fence seq_cst
  br label %wake_loop

wake_loop:
  %i = phi i64 [ 0, %posted ], [ %next_i, %wake_next ]
  %delegated_i = getelementptr i1, ptr %delegated, i64 %i
  %has_task = load i1, ptr %delegated_i
  br i1 %has_task, label %wake, label %wake_next
wake:
  %box_i = getelementptr %mailbox, ptr %boxes, i64 %i
  %worker_sleeps = getelementptr %mailbox, ptr %box_i, i64 0, i32 7
  call void @wake(ptr %box_i, ptr %worker_sleeps)
  br label %wake_next
wake_next:
  %next_i = add i64 %i, 1
  %more_to_wake = icmp ult i64 %next_i, %count
  br i1 %more_to_wake, label %wake_loop, label %run_loop

run_loop:
  %j = phi i64 [ 0, %wake_next ], [ %next_j, %run_next ]
  %box_j = getelementptr %mailbox, ptr %boxes, i64 %j
  %delegated_j = getelementptr i1, ptr %delegated, i64 %j
  %was_posted = load i1, ptr %delegated_j
  br i1 %was_posted, label %try_take_back, label %run
try_take_back:
  %taken_back = call i1 @take_back(ptr %box_j)
  br i1 %taken_back, label %take_back, label %run_next
take_back:
  store i1 false, ptr %delegated_j
  br label %run
run:
  call void %task(ptr %closure, i64 %j)
  br label %run_next
run_next:
  %next_j = add i64 %j, 1
  %more_to_run = icmp ult i64 %next_j, %count
  br i1 %more_to_run, label %run_loop, label %join_loop

join_loop:
  %k = phi i64 [ 0, %run_next ], [ %next_k, %join_next ]
  %delegated_k = getelementptr i1, ptr %delegated, i64 %k
  %is_away = load i1, ptr %delegated_k
  br i1 %is_away, label %join, label %join_next
join:
  %box_k = getelementptr %mailbox, ptr %boxes, i64 %k
  call void @join(ptr %box_k)
  br label %join_next
join_next:
  %next_k = add i64 %k, 1
  %more_to_join = icmp ult i64 %next_k, %count
  br i1 %more_to_join, label %join_loop, label %return
return:
  ret void
}

define void @gemmc_parallel_for(ptr %task, ptr %closure, i64 %count) {
  call void @share_out(ptr @gemmc_mailboxes, ptr %task, ptr %closure, i64 %count)
  ret void
}
