-- A shortcut runs before its script's helpers are even defined, and serves only an ordinary job:
-- one whose record has a single claim or a single run. It gives the same reply and the same record
-- as the script, sooner. In any other case it writes nothing, and the script goes on.

local function is_plain(state)
  return not (state.waiters or state.closed or state.recent or state.newest)
end

-- The stored state and its claim, if that is for now, is alive, and is all there is.
local function only_claim(stored)
  local state = stored and cjson.decode(stored)
  if not (state and state.claims and is_plain(state)) or state.taken then return end
  local gen, claim = next(state.claims)
  if gen and not next(state.claims, gen) and claim.kind == 'now' and claim.epoch == born and now < claim.ends then
    return state, claim, gen
  end
end
