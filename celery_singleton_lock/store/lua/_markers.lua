-- A marker is a small JSON string under a key of its own. _format.lua defines the fields of both kinds.
--   A message's marker, ran:call:<name>, says that the message is over, so that a copy of it is dropped. With
--   `pending` the message is not over, and the marker only carries facts to its other deliveries.
--   A run's marker, ran:gen:<name>, says how the run ended, for followers that arrive afterwards.

-- The decoded marker under that key, or nil. A damaged one counts as absent instead of failing the script:
-- without a marker a job may run once more, but still never beside another run.
local function read_marker(key)
  local text = redis.pcall('GET', key)
  if type(text) ~= 'string' then return nil end
  local ok, marker = pcall(cjson.decode, text)
  return ok and type(marker) == 'table' and marker or nil
end

-- Stores a marker in place of any under that key, until its `ends`. It merges nothing, unlike update_pending_marker,
-- and writes at once, unlike the changes to a record.
local function leave_marker(key, marker)
  redis.call('SET', key, cjson.encode(marker))
  keep_until(key, marker.ends)
end

-- Sets these fields in a message's pending marker, which it creates if need be, and keeps those of the others that
-- are listed below, which `copied` and `only_token` are not. save_turns.lua sets `ticket` and block_copies.lua sets
-- the block (`minder`, the one token that may run, and `minded_until`, its end), and a running job's copy can have
-- both. It leaves a marker without `pending` as it is, because that message is over.
local function update_pending_marker(key, fields, ends)
  local old = read_marker(key) or {pending = true}
  if not old.pending then return end
  -- A damaged value is not kept, as cjson might be unable to encode it. A new field has to be listed here. A marker
  -- that counts a lock_wait (`waits_since`) keeps its old expiry if that is later.
  local waits_since = is_storable_number(old.waits_since) and old.waits_since or nil
  leave_marker(key, {pending = true, waits_since = waits_since,
    ends = waits_since and is_storable_number(old.ends) and math.max(ends, old.ends) or ends,
    timed_out = is_storable_number(old.timed_out) and old.timed_out or nil,
    timed_out_cause = type(old.timed_out_cause) == 'string' and old.timed_out_cause or nil,
    ticket = fields.ticket or type(old.ticket) == 'string' and old.ticket or nil,
    minder = fields.minder or type(old.minder) == 'string' and old.minder or nil,
    minded_until = fields.minded_until or is_storable_number(old.minded_until) and old.minded_until or nil})
end
