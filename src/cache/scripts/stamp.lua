-- Runs an EXPIRE, PEXPIRE or GETEX, and gives the key its jitter and envelope. stamp.rs packs ARGV[1].
-- Returns an `Outcome`, or for a GETEX the value.
local call, key, outcome = redis.call, KEYS[1]
-- Redis prints a number slowly, so the arguments of the usual calls are strings.
local form, adopts, wraps, fresh, stale, asked = struct.unpack('>BBBI6I6s', ARGV[1])
local ttl, head = asked * (form == 1 and 1000 or 1), redis.pcall('getrange', key, '0', '37')
local version, timed, due, born, old_ttl, old_stale, length, time
if #head == 38 and head:sub(1, 8) == MAGIC then
  version, timed, due, born, old_ttl, old_stale, length = struct.unpack('>BBI6I6I6I6I4', head, 9)
  assert(version == 1, 'the value was written by a later snowshed')
end
-- The caller's own command comes first, so that Redis judges that. A full Redis allows any write after it.
if form == 1 then outcome = call('expire', key, asked)
elseif form == 2 then outcome = call('pexpire', key, asked)
else outcome = call('getex', key, 'px', asked) end

local plain = adopts == 1 and not version and not head.err and call('get', key)
if timed == 1 or adopts == 1 and version or plain and not plain:find('^[+-]?%d+$') then
  time = call('time')
  time = time[1] * 1000 + math.floor(time[2] / 1000)
end
local ends_at_ttl = timed == 1 and due + old_stale == born + old_ttl
if timed == 1 and time > due and not ends_at_ttl then
  -- It has expired for this caller, but other readers may still be given it.
  call('pexpireat', key, due + old_stale)
  if form < 3 then outcome = 0 end
elseif time then
  local bare = (wraps == 0 or form == 3) and MAGIC .. '\1\0' .. head:sub(11)
  if fresh + stale ~= ttl then call('pexpire', key, fresh + stale) end
  if wraps == 1 then
    head = struct.pack('>c8BBI6I6I6I6I4', MAGIC, 1, 1, time + fresh, time, ttl, stale, length or #plain)
    if plain then call('set', key, head .. plain, 'keepttl') else call('setrange', key, '0', head) end
  elseif timed == 1 then
    local rest = call('getrange', key, 38, -1)
    call('set', key, rest:sub(1, 8) == MAGIC and bare .. rest or rest, 'keepttl')
  end
  outcome = form < 3 and 2 or version and bare .. outcome:sub(39) or outcome
-- A set or any other hash may be an index of other keys, which must not end before them.
elseif adopts == 2 and call('type', key).ok == 'hash' then
  call('pexpire', key, fresh)
  outcome = 2
end
return outcome
