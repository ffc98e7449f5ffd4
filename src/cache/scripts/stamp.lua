-- Runs an EXPIRE, PEXPIRE or GETEX, and gives the key its jitter and envelope. stamp.rs packs ARGV[1].
-- Returns the command's reply, except that STAMPED stands for a 1 if the key has been given more than that.
local EXPIRE, PEXPIRE, GETEX, A_STRING, A_HASH, ABSENT, STAMPED = 1, 2, 3, 1, 2, 0, 2
local call, key, outcome = redis.call, KEYS[1]
local form, adopts, wraps, fresh, stale, asked = struct.unpack('>BBBI6I6s', ARGV[1])
local ttl, e = asked * (form == EXPIRE and 1000 or 1), open(key)

-- The caller's own command comes first, so that Redis judges that. A full Redis allows any write after it.
if form == EXPIRE then outcome = call('expire', key, asked)
elseif form == PEXPIRE then outcome = call('pexpire', key, asked)
else outcome = call('getex', key, 'px', asked) end

local plain = adopts == A_STRING and not e and redis.pcall('get', key)
local is_copy = e and (e.timed or adopts == A_STRING) or plain and not plain.err and not plain:find('^[+-]?%d+$')
local time = is_copy and now()
if e and not e.ends_at_ttl and time > e.expire_at then
  -- The value has expired for this caller, but other readers may still be given it.
  call('pexpireat', key, e.expire_at + e.stale)
  return form == GETEX and outcome or ABSENT
elseif is_copy then
  if fresh + stale ~= ttl then call('pexpire', key, fresh + stale) end
  if wraps == 1 then
    local new = header(e and e.length or #plain, { expire_at = time + fresh, written_at = time, ttl = ttl, stale = stale })
    if plain then call('set', key, new .. plain, 'keepttl') else call('setrange', key, '0', new) end
  elseif e and e.timed then
    call('set', key, storable(contents(key)), 'keepttl')
  end
  if form ~= GETEX then return STAMPED end
  -- The old header's times no longer apply to the value that is returned.
  return e and header(e.length) .. outcome:sub(#e.bytes + 1) or outcome
-- A set or any other hash may be an index of other keys, which must not end before them.
elseif adopts == A_HASH and call('type', key).ok == 'hash' then
  call('pexpire', key, fresh)
  return STAMPED
end
return outcome
