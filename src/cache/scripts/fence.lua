-- Runs a fill, except on the keys whose lease has been voided since its nil.
-- ARGV[1] says how many leases follow, as (place in KEYS, name, epoch); a lease with no epoch is voided
-- instead. So is one whose epoch is 'any', and then the key must exist.
-- Then comes whether a dropped fill deletes its key, and then the command.
-- A field's place is negative. Its hash existed at the nil, and a delete of that names no field.
local first, dropped = 3 * ARGV[1] + 3
for at = 2, first - 2, 3 do
  local place, lease, epoch = tonumber(ARGV[at]), ARGV[at + 1], ARGV[at + 2]
  local is_any = epoch == 'any'
  local record = (epoch == '' or is_any) and redis.pcall('set', lease, '1:void', 'xx', 'keepttl') or redis.pcall('get', lease)
  -- A table is an error, or the reply to that SET.
  if is_any and redis.pcall('exists', KEYS[math.abs(place)]) == 0
    or not is_any and epoch ~= '' and type(record) ~= 'table'
    and (epoch ~= (record and (record:match('^1:%d+:%d+:%d+:%d+:(%d+)') or record:match('^1:(%d+)')))
      or place < 0 and redis.pcall('exists', KEYS[-place]) == 0) then
    dropped = dropped or {}
    dropped[math.abs(place)] = true
  end
end
if not dropped then return redis.pcall(unpack(ARGV, first)) end
for place, key in ipairs(KEYS) do
  if not dropped[place] then
    redis.call('mset', key, ARGV[first + 2 * place])
  elseif ARGV[first - 1] == '1' then
    redis.pcall('del', key)
  end
end
return { ok = 'FENCED' }
