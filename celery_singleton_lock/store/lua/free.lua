-- An operator frees what was read a moment ago, unless it has changed hands since.
--   KEYS  epoch; record and line of each lock of one holder, or of the job of one claim
--   a     for a holder: token, force; for a claim: gen, call, ttl
--   reply 'released', 'gone', or 'refused' for a holder that has missed no heartbeat
--include records lines jobs

local function free_claim()
  local job = open_job(KEYS[2], KEYS[3])
  local claim = job.state.claims[a.gen]
  if not claim or claim.call ~= a.call then return 'gone' end
  withdraw(job)
  return 'released'
end

local function free_seats()
  local locks, kind = open_locks(2, (#KEYS - 1) / 2), 'gone'
  for _, lock in ipairs(locks) do
    local seat = seat_of(lock, a.token)
    if seat and seat.fence then
      if now < seat.doubt and not a.force then return 'refused' end
      kind = 'released'
    end
  end
  for _, lock in ipairs(kind == 'released' and locks or {}) do put(lock, a.token, false) end
  return kind
end

write_even_if_full()
local kind = a.gen and free_claim() or free_seats()
save_all()
return cjson.encode({kind = kind})
