-- Cancels the messages that one record knows of: it notes their task ids (see _cancelled.lua), removes their claims,
-- tickets and reserved permits, and wakes them, so that their workers end them. It frees no held permit: a running
-- body is stopped by its own worker, and releases its locks as usual. hold() and direct calls have no task id, and
-- are left alone.
--   KEYS   the set of revoked ids; the record, its line and its call order
--   args   task, id: if given, only the messages of that task, or with that task id, are cancelled;
--          whole_job: the record is a job's, whose calls so far are all cancelled, known or not;
--          stops_running: a run that has started is cancelled too. Otherwise it goes on, with its retries;
--          lease: the app's; revoked_for: as `lasts` in revoke.lua;
--          at, skip: from the previous reply, to go on with a long line
--   reply  calls: for each message, its task, its task id, where it was, and whether its body may yet store an
--          outcome. One may be listed twice;
--          skip: present if the line has more to go through, for which the caller runs this again;
--          at: the number that was drawn for this cancel
--include records lines runs cancelled

local revoked_key = next_key()
local record = open_next_records(1)[1]
local order_key, state = next_key(), record.state
local calls, woken = {}, {}
write_even_if_full()
local at = args.at or next_number()
prepare_job(record)

-- The task ids of those who hold the record. A ticket with such an id is a copy of a running message, and is left to
-- wait for its outcome.
local holding = {}
for _, permit in pairs(all_permits(record)) do
  if permit and permit.fence and permit.id then holding[permit.id] = true end
end

-- Whether this cancel is for the owner of a claim, a permit or a ticket. A claim does not name its task.
local function is_chosen(owner)
  if (owner.id or '') == '' or args.id and owner.id ~= args.id then return false end
  return not (args.task and owner.task) or owner.task == args.task
end

-- Notes a message as cancelled: its task id, its name (`call`) if its owner has that, and `token` if that is given.
local function note(owner, place, token, may_store_outcome)
  note_cancelled_id(revoked_key, owner.id, at, args.revoked_for)
  if owner.call then redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. owner.call) end
  if token then redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. token) end
  calls[#calls + 1] = {owner.task or '', owner.id, place, may_store_outcome or false}
end

-- Wakes a waiting process once with the token '*'. All of its messages that belong to this job then ask again,
-- wherever they wait: see Line.wake in worker/main/line.py.
local function wake_process(waiter)
  if not woken[waiter] then wake(record, '*', waiter) end
  woken[waiter] = true
end

-- Cancels a message whose ticket or reserved permit has just been removed. A worker of 0.2.0 does not know '*', and
-- has to be woken by the token, or its message would wait for ever without a ticket.
local function cancel_waiting(owner, token)
  -- A ticket's number tells the age of its message. A permit can have been reserved without a ticket.
  note(owner, 'waiting', owner.ends and token)
  wake_process(owner.waiter)
  wake(record, token, owner.waiter)
end

local function cancel_runs()
  local active = active_run(record)
  local is_stopped = args.stops_running and active and is_chosen(active.fields)
  if is_stopped and active.state ~= 'closing' then
    -- A run with a name (`gen`) learns of the cancel from mark_closing.lua, before its outcome is stored. Under "wait"
    -- and "allow" that script does not run. A holder whose heartbeat is overdue (`doubt`) is most likely dead.
    local may_store_outcome = active.state == 'running' and not active.fields.gen and now < active.fields.doubt
    note(active.fields, active.state, state.run, may_store_outcome)
    state.started = nil -- If its worker is dead, the run must not show as lost once its lease has lapsed.
  end
  -- A closing run keeps its outcome. In a cancelled job it is marked all the same, so that no later call joins it.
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
    -- In a whole job the followers are cancelled too, so no claim stays for them.
    if args.whole_job and not is_spared_retry then state.claims[run_name] = nil end
  end
  for message_name, lost in pairs(state.lost or {}) do
    if is_chosen(lost) then
      note(lost, 'queued')
      remove_lost_run(record, message_name)
    end
  end
end

-- Stores the state's `cancelled`, and ends what the job's earlier calls have left for later ones to wait for.
local function cancel_earlier_calls()
  local ends = math.max(now + CANCELLED_FOR, (state.cancelled or {}).ends or 0)
  for _, claim in pairs(state.claims) do ends = math.max(ends, claim.ends) end
  state.cancelled = {at = at, ends = ends, spared = not args.stops_running and next(holding) and holding or nil}
  for _, text in ipairs(state.ordered and redis.call('ZRANGE', order_key, 0, -1) or {}) do
    local entry = cjson.decode(text)
    if is_chosen(entry) and not holding[entry.id] then note(entry, entry.waiter and 'waiting' or 'queued') end
    if entry.waiter then wake_process(entry.waiter) end
  end
  -- The next call has to run, so min_interval ends too, as in end_interval.lua.
  if args.stops_running then state.recent, state.pace = nil, nil end
  state.ordered = nil
  redis.call('UNLINK', order_key)
  -- Under "latest", the next call inherits neither a ticket number nor the time from which max_wait is counted.
  local ranks = state.newest or {}
  ranks.waiting, ranks.ticket, ranks.token, ranks.waiter = nil, nil, nil, nil
  ranks.since, ranks.overdue, ranks.spared = nil, nil, nil
end

-- Goes through up to MOST_STEPS of the tickets and placeholders that were in the line at the time `at`. Returns how
-- many members the next script has to skip, or nil if this was the last of them.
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

if not args.at then -- This is the first script of this cancel.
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
-- While more of the line is to be cancelled, it must not move on.
if skip then save_record(record) else advance_lines_and_save() end
return cjson.encode({calls = calls, skip = skip, at = at})
