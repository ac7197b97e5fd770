-- Cancels the messages that one record knows of: it notes their task ids (see _cancelled.lua), removes their claims,
-- tickets and reserved permits, and wakes them, so that their workers end them. It frees no held permit: a running
-- body is stopped by its own worker, and releases its locks as usual. hold() and direct calls have no task id, and
-- are left alone. control.cancel runs this for each record in turn, and then stores REVOKED for the calls in the
-- reply. The messages stay on the broker until a worker drops them.
--   KEYS   the set of revoked ids; the record, its line and its call order
--   args   task, id: if given, only the messages of that task, or with that task id, are cancelled;
--          whole_job: the record is a job's, whose calls so far are all cancelled, known or not;
--          stops_running: a run that has started is cancelled too. Otherwise it goes on, with its retries;
--          lease: the app's; revoked_for: as `lasts` in revoke.lua;
--          at, skip: from the previous reply, to go on with a long line
--   reply  calls: for each message, its task, its task id, where it was ('queued', 'waiting', 'running' or
--          'spanning'), and whether its body may yet store an outcome. One may be listed twice;
--          skip: present if the line has more to go through, for which the caller runs this again;
--          at: the time of this cancel in microseconds, from next_number
--include records lines runs cancelled

local revoked_key = next_key()
local record = open_next_records(1)[1]
local order_key, state = next_key(), record.state
local calls, woken = {}, {}
write_even_if_full()
local at = args.at or next_number()
prepare_job(record)

-- The set of task ids that have a held permit in this record. A ticket, a reserved permit, a placeholder or an order
-- entry with such an id belongs to a running message, or to its copy or its retry, and is not cancelled by itself.
-- Without `stops_running`, these ids and their retries go on.
local holding = {}
for _, permit in pairs(all_permits(record)) do
  if permit and permit.fence and permit.id then holding[permit.id] = true end
end

-- Whether this cancel's `id` and `task` select a claim, a lost run, a permit, a ticket or an order entry. One with no
-- task id is never selected: that of hold() or a direct call, a pause, or an unconfirmed claim. Only permits and
-- tickets name their task, so the others pass the test of `task`.
local function is_chosen(owner)
  if (owner.id or '') == '' or args.id and owner.id ~= args.id then return false end
  return not (args.task and owner.task) or owner.task == args.task
end

-- Notes a message as cancelled in `revoked`, and lists it in the reply. It notes its task id, its name (`call`) if
-- `owner` has that, and `token` if that is given. It removes nothing and wakes nobody. `place` is where the message
-- was. With `may_store_outcome`, control.cancel stores no REVOKED, which the body could overwrite.
local function note(owner, place, token, may_store_outcome)
  note_cancelled_id(revoked_key, owner.id, at, args.revoked_for)
  if owner.call then redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. owner.call) end
  if token then redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. token) end
  calls[#calls + 1] = {owner.task or '', owner.id, place, may_store_outcome or false}
end

-- Sends a waiting process a wake-up with the token '*', at most once in this script. At its next tick, all its
-- waiting messages whose job is this record ask again, at whichever lock they wait. Until then it takes no wake-up
-- from this record to mean that a permit is reserved. See Line.wake in worker/main/line.py.
local function wake_process(waiter)
  if not woken[waiter] then wake(record, '*', waiter) end
  woken[waiter] = true
end

-- Notes and wakes a message whose ticket or reserved permit the caller has just removed. When it asks again,
-- deliver.lua says 'cancelled'. The wake-up '*' comes first, so that its worker does not take the second for its
-- turn. The second is needed because '*' finds messages only by their job's record, and a worker of 0.2.0 ignores it.
local function cancel_waiting(owner, token)
  -- Only a permit has `ends`, so the token is noted only for a permit. A message with a ticket needs no such note, as
  -- its ticket number shows that it is older than the cancel, even if it has no `sent_at`.
  note(owner, 'waiting', owner.ends and token)
  wake_process(owner.waiter)
  wake(record, token, owner.waiter)
end

-- Cancels the selected runs of a job's record: the active one if `stops_running`, the claims, and the lost runs. The
-- active run is only marked: it keeps its permits until its worker has stopped it (worker/pool/stopping.py), or for a
-- spanning job until its workflow ends. A named lock's record has no runs.
local function cancel_runs()
  local active = active_run(record)
  local is_stopped = args.stops_running and active and is_chosen(active.fields)
  if is_stopped and active.state ~= 'closing' then
    -- A run has a name (`gen`) if its policy merges calls. It then learns of the cancel from mark_closing.lua, and
    -- stores no outcome. Under "wait" and "allow" that script may not run, so the body may still store one, unless
    -- its holder has missed a heartbeat (`doubt` has passed) and so is most likely dead.
    local may_store_outcome = active.state == 'running' and not active.fields.gen and now < active.fields.doubt
    note(active.fields, active.state, state.run, may_store_outcome)
    state.started = nil -- If its worker is dead, the run must not show as lost once its lease has lapsed.
  end
  -- A closing run is not noted above, and the pool stores its outcome. If the whole job is cancelled it is marked all
  -- the same, so that finish.lua leaves nothing for a later call to join or follow.
  if is_stopped and (active.state ~= 'closing' or args.whole_job) then
    active.fields.cancelled = true
    mark_run_changed(record, active)
  end
  for run_name, claim in pairs(state.claims) do
    local is_spared_retry = holding[claim.id or ''] and not args.stops_running
    if is_chosen(claim) and not is_spared_retry then
      note(claim, 'queued')
      withdraw_claim(record, run_name, claim.call, args.lease)
    end
    -- withdraw_claim keeps a claim that has followers, and one with no task id was not selected. A cancel of the
    -- whole job ends those messages too, by its time, so their claims go.
    if args.whole_job and not is_spared_retry then state.claims[run_name] = nil end
  end
  for message_name, lost in pairs(state.lost or {}) do
    if is_chosen(lost) then
      note(lost, 'queued')
      remove_lost_run(record, message_name)
    end
  end
end

-- For `whole_job`: stores the time of the cancel in the state's `cancelled`, which ends every earlier call of the job
-- when it reaches a worker, also one that Redis does not know. It cancels the entries of the call order and deletes
-- that, so that no later call waits for them. Claims and tickets are left to cancel_runs and cancel_line.
local function cancel_earlier_calls()
  local ends = math.max(now + CANCELLED_FOR, (state.cancelled or {}).ends or 0)
  for _, claim in pairs(state.claims) do ends = math.max(ends, claim.ends) end
  state.cancelled = {at = at, ends = ends, spared = not args.stops_running and next(holding) and holding or nil}
  for _, text in ipairs(state.ordered and redis.call('ZRANGE', order_key, 0, -1) or {}) do
    local entry = cjson.decode(text)
    if is_chosen(entry) and not holding[entry.id] then note(entry, entry.waiter and 'waiting' or 'queued') end
    if entry.waiter then wake_process(entry.waiter) end
  end
  -- The next call has to run, so min_interval ends too: both the finished run that it would join (`recent`) and the
  -- rate state that would delay it (`pace`). A cancel of only a task's waiting calls has no `stops_running`, and
  -- leaves them.
  if args.stops_running then state.recent, state.pace = nil, nil end
  state.ordered = nil
  redis.call('UNLINK', order_key)
  -- Under "latest", the next call inherits neither a ticket number nor the time from which max_wait is counted. The
  -- highest rank stays in the rank state (`newest`), so older messages are still replaced.
  local ranks = state.newest or {}
  ranks.waiting, ranks.ticket, ranks.token, ranks.waiter = nil, nil, nil, nil
  ranks.since, ranks.overdue, ranks.spared = nil, nil, nil
end

-- Cancels and removes the selected tickets and placeholders, among the next MOST_STEPS whose numbers are not above
-- `at`. Later ones are newer than the cancel. Returns nil if the line is done. Otherwise it returns how many members
-- have been left in place so far, which the next run of this script skips.
local function cancel_line()
  if not has_line(record) then return nil end
  local skip = args.skip or 0
  local members = redis.call('ZRANGEBYSCORE', record.line, '-inf', at, 'LIMIT', skip, MOST_STEPS)
  for _, text in ipairs(members) do
    local fields = cjson.decode(text)
    local ticket = {waiter = fields[3], task = fields[4], id = fields[5]}
    if is_chosen(ticket) and not holding[ticket.id] then
      redis.call('ZREM', record.line, text)
      local is_placeholder = ticket.waiter == SENT or ticket.waiter == DELIVERED
      if is_placeholder then note(ticket, 'queued') else cancel_waiting(ticket, fields[1]) end
    else
      skip = skip + 1
    end
  end
  if redis.call('EXISTS', record.line) == 0 then state.expected, state.gap = nil, nil end
  return #members == MOST_STEPS and skip or nil
end

if not args.at then -- This is the first run for this record. Later runs only go on with its line.
  if args.whole_job then cancel_earlier_calls() end
  cancel_runs()
  for waiter in pairs(state.waiting_elsewhere or {}) do wake_process(waiter) end
end
for token, permit in pairs(all_permits(record)) do
  if permit and not permit.fence and is_chosen(permit) and not holding[permit.id] then
    set_permit(record, token, false)
    cancel_waiting(permit, token)
  end
end
local skip = cancel_line()
raise_last_cancel(revoked_key, at)
-- While more of the line is to be cancelled, this script does not advance it, as that would reserve permits for
-- tickets that are about to be cancelled. Another script may, which is why each run looks at the permits again.
if skip then save_record(record) else advance_lines_and_save() end
return cjson.encode({calls = calls, skip = skip, at = at})
